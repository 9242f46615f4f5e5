"""`check`: gate an ONNX file that something else wrote."""

import hashlib
import itertools
import os
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from rope_export.api.against import load_against
from rope_export.api.options import CheckOptions, taking
from rope_export.api.requests import Gate, asked_sizes, require_runnable, require_sizes_suit, several
from rope_export.core.errors import RequestError
from rope_export.core.examples import Examples, read_examples
from rope_export.core.results import CheckedFile, Report
from rope_export.core.stages import stage
from rope_export.onnx_files.reading import open_file, read_model, require_file, sort_nodes
from rope_export.verification.inspection import apply_rules, file_subject, require_reach, show_signature
from rope_export.verification.whole_file import Runnable, WholeFile


@taking(CheckOptions)
def check(options: CheckOptions) -> Report:
    """Apply the target's rules and run the file at several sizes. `against` adds its RoPE, and its outputs.

    `file` and `target` may each be a list. Raises RequestError where the command line ends with status 2.
    """
    names = list(dict.fromkeys(map(os.fspath, several(options.file))))
    gates = {gate.target.name: gate for gate in (Gate.of(options, each) for each in several(options.target))}
    if not names or not gates:
        raise RequestError("There is no file or no target to check.", "Name one of each at least.")
    examples = read_examples(options.inputs)
    if examples and options.rope_only:
        raise RequestError("--rope-only runs nothing on --inputs.", "Give one of them.")
    for name in names:
        require_file(Path(name))
    whole, sha256 = Report(), cache(_sha256)
    for name, gate in itertools.product(names, gates.values()):
        label = f"{name} for {gate.target.name}" if len(gates) > 1 else name
        stage(f"Reading {label}")
        report = _check_one(options, name, label, gate, examples)
        report.files.append(CheckedFile(name, gate.target.name, sha256(name), report.passed, report.checked))
        if len(names) == len(gates) == 1:
            return report
        report.ropes = [replace(each, subject=label) for each in report.ropes]
        report.notes = [f"{label}: {note}" for note in report.notes]
        report.signal_to_noise = {f"{label}: {key}": each for key, each in report.signal_to_noise.items()}
        whole.extend(report)
    return whole.ignore(gate.ignored)


def _sha256(name: str) -> str:
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_one(options: CheckOptions, name: str, label: str, gate: Gate, examples: Examples | None) -> Report:
    path, sizes = Path(name), asked_sizes(options)
    report = Report() if options.rope_only else gate.new_report()
    with tempfile.TemporaryDirectory() as scratch:
        if options.rope_only:
            model, runnable = read_model(path, needs_weights=False), None
            sort_nodes(model)
        else:
            source, path = open_file(path, Path(scratch))
            model = source.model
            runnable = Runnable(source, path, Path(scratch), gate.provider, gate.further_providers(model))
        subject = replace(file_subject(name, model, gate.provider.name, gate.target), label=label)
        against, feeder = load_against(options, model, sizes, examples, options.rope_only)
        signature = feeder.signature
        if runnable:
            require_runnable(signature, gate.provider)
        if against.backbone:
            require_sizes_suit(sizes, against.backbone.inputs.grid, signature)
        # Tables that are constants do not say which grid they are for.
        elif signature.two_dimensional or not any(each.rope.two_dimensional for each in against.variants):
            require_sizes_suit(sizes, signature.two_dimensional, signature)
        apply_rules(path, model, gate.target, subject, report)
        show_signature(signature, subject, report)
        file = WholeFile(model, feeder, against, subject, report, gate.max_position, sizes, examples)
        file.judge(runnable)
        if options.rope_only or "runs" in report.checked:
            file.tell_angles(gate.fp16_device)
        file.tell_ropes()
    require_reach(gate.max_position, subject, report.ignore(gate.ignored))
    return report.ignore(gate.ignored)
