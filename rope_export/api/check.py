"""`check`: gate an ONNX file that something else wrote."""

import os
import tempfile
from pathlib import Path

from rope_export.api.against import load_against
from rope_export.api.options import CheckOptions, taking
from rope_export.api.requests import Gate, asked_sizes, require_runnable, require_sizes_suit
from rope_export.core.errors import RequestError
from rope_export.core.examples import read_examples
from rope_export.core.results import Report
from rope_export.onnx_files.reading import opened, read_model, sort_nodes
from rope_export.verification.inspection import apply_rules, file_subject, require_reach, show_signature
from rope_export.verification.whole_file import Runnable, WholeFile


@taking(CheckOptions)
def check(options: CheckOptions) -> Report:
    """Apply the target's rules and run the file at several sizes. `against` adds its RoPE, and its outputs.

    Raises RequestError where the command line ends with status 2.
    """
    path, gate, sizes = Path(options.file), Gate.of(options), asked_sizes(options)
    examples = read_examples(options.inputs)
    if examples and options.rope_only:
        raise RequestError("--rope-only runs nothing on --inputs.", "Give one of them.")
    report = Report() if options.rope_only else gate.new_report()
    with tempfile.TemporaryDirectory() as scratch:
        if options.rope_only:
            model, runnable = read_model(path, needs_weights=False), None
            sort_nodes(model)
        else:
            model = (source := opened(read_model(path), Path(scratch))).model
            runnable = Runnable(source, path, Path(scratch), gate.provider, gate.further_providers(model))
        subject = file_subject(os.fspath(options.file), model, gate.provider.name, gate.target)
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
