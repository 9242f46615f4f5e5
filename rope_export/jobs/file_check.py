"""The steps of `check`, for one file and for several."""

import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from rope_export.core.errors import OutputIsInputError, RequestError, as_request_error
from rope_export.jobs.verifying import verify_file
from rope_export.onnx_files.example_inputs import read_examples
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.metadata import has_random_weights
from rope_export.onnx_files.paged_attention import PAGED_NOTE, unpaged
from rope_export.onnx_files.reading import open_file, open_without_weights
from rope_export.request.against import load_against
from rope_export.request.gate import Gate
from rope_export.request.options import CheckOptions, several
from rope_export.request.sizes import asked_sizes, require_runnable, require_sizes_suit
from rope_export.system.files import scratch_folder
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import CheckedFile, Report, combined
from rope_export.verification.against import Against
from rope_export.verification.inspection import apply_rules, file_subject
from rope_export.verification.whole_file import Scope, WholeFile

RANDOM_WEIGHTS = "The file's metadata says that its weights are random, so it is not a trained model."


@dataclass(frozen=True)
class FileCheck:
    """One file, held to one target."""

    options: CheckOptions
    name: str
    # What the report calls it. With several targets, this names the target too.
    label: str
    gate: Gate
    scope: Scope
    # Hashes a file once, however many targets it is checked for.
    sha256: Callable[[str], str]

    def run(self) -> Report:
        """Check the file. Raises RequestError if it cannot be read, or does not suit the options."""
        stage(f"Reading {self.label}")
        with scratch_folder() as scratch:
            report = self._read_and_verify(scratch)
        target = self.gate.target.name
        report.files.append(
            CheckedFile(self.name, target, self.sha256(self.name), report.passed, report.checked)
        )
        return report

    def refusal(self, error: RequestError) -> Report:
        """Return the report on a file that could not be checked."""
        found = replace(finding(codes.REFUSED, error.cause, remedy=error.remedy), subject=self.label)
        file = CheckedFile(
            self.name, self.gate.target.name, sha256="", passed=False, checked=[], refused=str(error)
        )
        return Report(findings=[found], files=[file])

    def _read_and_verify(self, scratch: Path) -> Report:
        gate = self.gate
        rope_only = self.options.rope_only
        stored = open_without_weights(Path(self.name)) if rope_only else open_file(Path(self.name), scratch)
        subject = replace(
            file_subject(self.name, stored.model, gate.provider.name, gate.target), label=self.label
        )

        # Nothing of a paged file can be run whole, so it may as well be read with other inputs.
        file = stored.with_model(unpaged(stored.model)) if rope_only else stored
        against, file = load_against(
            self.options, file, list(self.scope.sizes), self.scope.examples, rope_only
        )
        self._require_suitable(file.signature, against)

        observed = Observations()
        if has_random_weights(stored.model):
            observed.notes.append(RANDOM_WEIGHTS)
        if file.model is not stored.model:
            observed.notes.append(PAGED_NOTE)
        observed.extend(apply_rules(stored, gate.target, subject))

        devices = None if rope_only else gate.devices_for(file.model, scratch)
        whole = WholeFile(file, against, subject, self.scope, devices)
        observed.extend(whole.describe_ropes())
        return verify_file("check", gate, whole, observed)

    def _require_suitable(self, signature: Signature, against: Against) -> None:
        """Refuse a provider or sizes that the file cannot take."""
        sizes = list(self.scope.sizes)
        if not self.options.rope_only:
            require_runnable(signature, self.gate.provider)
        if against.backbone:
            require_sizes_suit(sizes, against.backbone.inputs.grid, signature)
        # Where a file's tables are constants, a grid only says which one they are for.
        elif signature.two_dimensional or not any(
            variant.rope.two_dimensional for variant in against.variants
        ):
            require_sizes_suit(sizes, signature.two_dimensional, signature)


def plan_checks(options: CheckOptions) -> list[FileCheck]:
    """Return a check for each file and each target. Raises RequestError if the options are bad."""
    names = list(dict.fromkeys(map(os.fspath, several(options.file))))
    all_gates = [Gate.of(options, target) for target in several(options.target)]
    gates = list({gate.target.name: gate for gate in all_gates}.values())
    if not names or not gates:
        raise RequestError("There is no file or no target to check.", "Name one of each at least.")
    examples = read_examples(options.inputs)
    if examples and options.rope_only:
        raise RequestError("--rope-only runs nothing on --inputs.", "Give one of them.")

    scope = Scope(gates[0].max_position, asked_sizes(options), examples, options.min_snr)
    sha256 = cache(_sha256)
    checks = []
    for name, gate in itertools.product(names, gates):
        label = f"{name} for {gate.target.name}" if len(gates) > 1 else name
        checks.append(FileCheck(options, name, label, gate, scope, sha256))
    return checks


def run_several(checks: Sequence[FileCheck]) -> Report:
    """Run every check, and join the reports. A file that is refused does not stop the others.

    Raises:
        RequestError: Every file was refused.
    """
    reports = []
    refusals = []
    for check in checks:
        try:
            reports.append(_labelled(check.run(), check.label))
        except OutputIsInputError:
            raise
        except Exception as error:
            # Whatever it is, this file fails, and the others still get their verdicts.
            refusals.append(as_request_error(error))
            reports.append(check.refusal(refusals[-1]))
    if len(refusals) == len(reports):
        causes = dict.fromkeys(refusal.cause for refusal in refusals)
        raise RequestError(" ".join(causes), refusals[0].remedy)
    return combined(reports)


def _sha256(name: str) -> str:
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _labelled(report: Report, label: str) -> Report:
    """Say which file each detail is about."""
    report.ropes = [replace(rope, subject=label) for rope in report.ropes]
    report.notes = [f"{label}: {note}" for note in report.notes]
    report.signal_to_noise = {f"{label}: {key}": each for key, each in report.signal_to_noise.items()}
    return report
