"""`check`: gate an ONNX file that something else wrote."""

import hashlib
import itertools
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from rope_export.core.errors import OutputIsInputError, RequestError, as_request_error
from rope_export.onnx_files.example_inputs import read_examples
from rope_export.onnx_files.metadata import has_random_weights
from rope_export.onnx_files.paged_attention import PAGED_NOTE, unpaged
from rope_export.onnx_files.reading import open_file, read_model, sort_nodes
from rope_export.request.against import load_against
from rope_export.request.gate import Gate, asked_sizes, require_runnable, require_sizes_suit, several
from rope_export.request.options import CheckOptions, taking
from rope_export.system.files import scratch_folder
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import CheckedFile, Report, combined
from rope_export.verification.inspection import apply_rules, file_subject
from rope_export.verification.reach import reach_outcomes
from rope_export.verification.whole_file import Runnable, Scope, WholeFile

RANDOM_WEIGHTS = "The file's metadata says that its weights are random, so it is not a trained model."


@taking(CheckOptions)
def check(options: CheckOptions) -> Report:
    """Apply the target's rules and run the file at several sizes. `against` adds its RoPE, and its outputs.

    `file` and `target` may each be a list. A file that cannot be checked then fails with `refused`.

    Raises:
        RequestError: The request is bad, or none of the files can be checked.
    """
    names = list(dict.fromkeys(map(os.fspath, several(options.file))))
    gates = {gate.target.name: gate for gate in (Gate.of(options, each) for each in several(options.target))}
    if not names or not gates:
        raise RequestError("There is no file or no target to check.", "Name one of each at least.")
    examples = read_examples(options.inputs)
    if examples and options.rope_only:
        raise RequestError("--rope-only runs nothing on --inputs.", "Give one of them.")
    first_gate = next(iter(gates.values()))
    scope = Scope(first_gate.max_position, asked_sizes(options), examples, options.min_snr)
    sha256 = cache(_sha256)

    def check_one(name: str, label: str, gate: Gate) -> Report:
        stage(f"Reading {label}")
        with scratch_folder() as scratch:
            report = _judge(options, name, label, gate, scope, scratch)
        report.files.append(CheckedFile(name, gate.target.name, sha256(name), report.passed, report.checked))
        return report

    if len(names) == len(gates) == 1:
        return check_one(names[0], names[0], first_gate)
    reports, refusals = [], []
    for name, gate in itertools.product(names, gates.values()):
        label = f"{name} for {gate.target.name}" if len(gates) > 1 else name
        try:
            reports.append(_labelled(check_one(name, label, gate), label))
        except OutputIsInputError:
            raise
        except Exception as error:
            # Whatever it is, this file fails, and the others still get their verdicts.
            refusals.append(as_request_error(error))
            reports.append(_refused(name, label, gate, refusals[-1]))
    if len(refusals) == len(reports):
        raise RequestError(" ".join(dict.fromkeys(each.cause for each in refusals)), refusals[0].remedy)
    return combined(reports)


def _sha256(name: str) -> str:
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _labelled(report: Report, label: str) -> Report:
    """Say which file each detail is about."""
    report.ropes = [replace(each, subject=label) for each in report.ropes]
    report.notes = [f"{label}: {note}" for note in report.notes]
    report.signal_to_noise = {f"{label}: {key}": each for key, each in report.signal_to_noise.items()}
    return report


def _refused(name: str, label: str, gate: Gate, error: RequestError) -> Report:
    found = replace(finding(codes.REFUSED, error.cause, remedy=error.remedy), subject=label)
    file = CheckedFile(name, gate.target.name, sha256="", passed=False, checked=[], refused=str(error))
    return Report(findings=[found], files=[file])


def _judge(options: CheckOptions, name: str, label: str, gate: Gate, scope: Scope, scratch: Path) -> Report:
    path, runnable = Path(name), None
    if options.rope_only:
        model = read_model(path, needs_weights=False)
        sort_nodes(model)
    else:
        source, path = open_file(path, scratch)
        model = source.model
        runnable = Runnable(source, path, scratch, gate.provider, gate.further_providers(model))
    subject = replace(file_subject(name, model, gate.provider.name, gate.target), label=label)
    sizes = list(scope.sizes)
    # Nothing of a paged file can be run whole, so it may as well be read with other inputs.
    readable = unpaged(model) if options.rope_only else model
    against, feeder = load_against(options, readable, sizes, scope.examples, options.rope_only)
    signature = feeder.signature
    if runnable:
        require_runnable(signature, gate.provider)
    if against.backbone:
        require_sizes_suit(sizes, against.backbone.inputs.grid, signature)
    # Tables that are constants do not say which grid they are for.
    elif signature.two_dimensional or not any(each.rope.two_dimensional for each in against.variants):
        require_sizes_suit(sizes, signature.two_dimensional, signature)

    observed = Observations(notes=[RANDOM_WEIGHTS] if has_random_weights(model) else [])
    observed.notes += [] if readable is model else [PAGED_NOTE]
    observed.extend(apply_rules(path, model, gate.target, subject))
    file = WholeFile(readable, feeder, against, subject, scope, runnable)
    observed.extend(file.examine_rope())
    if runnable:
        runs = file.examine_runs()
        observed.extend(runs)
        observed.extend(file.examine_on_devices(runs))
    observed.extend(file.examine_angles(gate.fp16_device))
    observed.extend(file.describe_ropes())
    observed.outcomes += reach_outcomes(gate.max_position, observed.outcomes)
    further = runnable.further if runnable else ()
    return gate.judge("check", observed, subject, further, against, options.rope_only)
