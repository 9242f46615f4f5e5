"""The steps of `check`, for one file and for several."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rope_export.core.errors import OutputIsInputError, RequestError, as_request_error
from rope_export.jobs.verifying import verify_file
from rope_export.onnx_files.example_inputs import read_examples
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.metadata import has_random_weights
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.paged_attention import PAGED_NOTE, unpaged
from rope_export.onnx_files.reading import open_file, open_without_weights
from rope_export.request.against import load_against
from rope_export.request.gate import Gate
from rope_export.request.options import CheckOptions, several
from rope_export.request.sizes import asked_sizes, require_runnable, require_sizes_suit
from rope_export.rules.validity import Checker
from rope_export.runtimes.providers import Devices
from rope_export.system.files import scratch_folder
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import CheckedFile, Report, Subject, combined
from rope_export.verification.against import Against
from rope_export.verification.inspection import apply_rules, file_subject
from rope_export.verification.whole_file import Scope, WholeFile

RANDOM_WEIGHTS = "The file's metadata says that its weights are random, so it is not a trained model."


@dataclass(frozen=True)
class FileCheck:
    """One file, and the targets that it is held to."""

    options: CheckOptions
    name: str
    gates: Sequence[Gate]
    scope: Scope

    def run(self) -> Report:
        """Check the file for its only target.

        Raises:
            RequestError: The file cannot be read, or does not suit the options.
        """
        [gate] = self.gates
        with scratch_folder() as scratch:
            return _Examination(self, scratch).report_for(gate)

    def run_each(self) -> list[Report | RequestError]:
        """Return, for each target, its report or why the file was refused."""
        with scratch_folder() as scratch:
            return _Examination(self, scratch).attempt_each()

    def labelled(self, result: Report | RequestError, gate: Gate) -> Report:
        """Return the result for one target as a part of a report on several files or targets."""
        target = gate.target.name
        label = f"{self.name} for {target}" if len(self.gates) > 1 else self.name
        if isinstance(result, Report):
            return _relabelled(result, self.name, label, target)

        found = replace(finding(codes.REFUSED, result.cause, remedy=result.remedy), subject=label)
        file = CheckedFile(self.name, target, sha256="", passed=False, checked=[], refused=str(result))
        return Report(findings=[found], files=[file])


@dataclass(frozen=True)
class _Loaded:
    """A file and its model, ready to be examined."""

    stored: OnnxFile
    # The file as it is read and run, with the feeder that suits the model.
    file: OnnxFile
    against: Against
    subject: Subject
    checker: Checker


class _Examination:
    """Gives a file's report for each target. What no target changes is done once, when it is first needed."""

    def __init__(self, check: FileCheck, scratch: Path) -> None:
        self._check = check
        self._scratch = scratch
        self._rope_only = check.options.rope_only
        # Every target has the same first provider.
        self._first_gate = check.gates[0]

    def attempt_each(self) -> list[Report | RequestError]:
        results: list[Report | RequestError] = []
        for gate in self._check.gates:
            try:
                results.append(self.report_for(gate))
            except OutputIsInputError:
                raise
            except Exception as error:
                # Whatever it is, this check fails, and the others still get their verdicts.
                refusal = as_request_error(error)
                # A new error has no traceback, which would keep the file in memory.
                results.append(RequestError(refusal.cause, refusal.remedy))
        return results

    def report_for(self, gate: Gate) -> Report:
        loaded = self._loaded
        observed = Observations()
        if has_random_weights(loaded.stored.model):
            observed.notes.append(RANDOM_WEIGHTS)
        if loaded.file.model is not loaded.stored.model:
            observed.notes.append(PAGED_NOTE)
        stage(f"Applying the rules of {gate.target.name}")
        observed.extend(apply_rules(loaded.stored, gate.target, loaded.subject, loaded.checker))

        whole = self._whole.on_devices(self._devices(gate))
        observed.extend(whole.describe_ropes())
        report = verify_file("check", gate, whole, observed)
        file = CheckedFile(self._check.name, gate.target.name, self._sha256, report.passed, report.checked)
        report.files.append(file)
        return report

    @cached_property
    def _loaded(self) -> _Loaded:
        check = self._check
        gate = self._first_gate
        stage(f"Reading {check.name}")
        path = Path(check.name)
        stored = open_without_weights(path) if self._rope_only else open_file(path, self._scratch)
        subject = file_subject(check.name, stored.model, gate.provider.name, gate.target)

        # Nothing of a paged file can be run whole, so it may as well be read with other inputs.
        file = stored.with_model(unpaged(stored.model)) if self._rope_only else stored
        against, file = load_against(
            check.options, file, list(check.scope.sizes), check.scope.examples, self._rope_only
        )
        self._require_suitable(file.signature, against)
        assert stored.content is not None
        return _Loaded(stored, file, against, subject, Checker(stored.content, stored.model))

    @cached_property
    def _whole(self) -> WholeFile:
        loaded = self._loaded
        devices = self._devices(self._first_gate)
        return WholeFile(loaded.file, loaded.against, loaded.subject, self._check.scope, devices)

    @cached_property
    def _sha256(self) -> str:
        with open(self._check.name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _devices(self, gate: Gate) -> Devices | None:
        return None if self._rope_only else gate.devices_for(self._loaded.file.model, self._scratch)

    def _require_suitable(self, signature: Signature, against: Against) -> None:
        """Refuse a provider or sizes that the file cannot take."""
        sizes = list(self._check.scope.sizes)
        if not self._rope_only:
            require_runnable(signature, self._first_gate.provider)
        if against.backbone:
            require_sizes_suit(sizes, against.backbone.inputs.grid, signature)
        # Where a file's tables are constants, a grid only says which one they are for.
        elif signature.two_dimensional or not any(
            variant.rope.two_dimensional for variant in against.variants
        ):
            require_sizes_suit(sizes, signature.two_dimensional, signature)


def plan_checks(options: CheckOptions) -> list[FileCheck]:
    """Return a check for each file. Raises RequestError if the options are bad."""
    names = list(dict.fromkeys(map(os.fspath, several(options.file))))
    all_gates = [Gate.of(options, target) for target in several(options.target)]
    gates = list({gate.target.name: gate for gate in all_gates}.values())
    if not names or not gates:
        raise RequestError("There is no file or no target to check.", "Name one of each at least.")
    examples = read_examples(options.inputs)
    if examples and options.rope_only:
        raise RequestError("--rope-only runs nothing on --inputs.", "Give one of them.")

    scope = Scope(gates[0].max_position, asked_sizes(options), examples, options.min_snr)
    return [FileCheck(options, name, gates, scope) for name in names]


def run_checks(checks: Sequence[FileCheck]) -> Report:
    """Run every check, and join the reports. A file that is refused does not stop the others.

    Raises:
        RequestError: Every file was refused.
    """
    if len(checks) == 1 and len(checks[0].gates) == 1:
        return checks[0].run()

    reports = []
    refusals = []
    for check in checks:
        for gate, result in zip(check.gates, check.run_each(), strict=True):
            reports.append(check.labelled(result, gate))
            if isinstance(result, RequestError):
                refusals.append(result)
    if len(refusals) == len(reports):
        causes = dict.fromkeys(refusal.cause for refusal in refusals)
        raise RequestError(" ".join(causes), refusals[0].remedy)
    return combined(reports)


def _relabelled(report: Report, name: str, label: str, target: str) -> Report:
    """Return a copy of the report on the file `name`, in which each detail says what it is about."""

    def titled(title: str) -> str:
        # A title starts with the file's name. A tool that was not run has none.
        return label + title.removeprefix(name) if title else title

    cases = []
    for case in report.cases:
        subject = replace(case.subject, label=titled(case.subject.label), target=target)
        cases.append(replace(case, subject=subject))
    return replace(
        report,
        cases=cases,
        findings=[replace(found, subject=titled(found.subject)) for found in report.findings],
        coverage=[replace(coverage, subject=titled(coverage.subject)) for coverage in report.coverage],
        signatures=[replace(signature, subject=titled(signature.subject)) for signature in report.signatures],
        tools=[replace(tool_run, subject=titled(tool_run.subject)) for tool_run in report.tools],
        ropes=[replace(rope, subject=label) for rope in report.ropes],
        notes=[f"{label}: {note}" for note in report.notes],
        signal_to_noise={f"{label}: {output}": ratio for output, ratio in report.signal_to_noise.items()},
    )
