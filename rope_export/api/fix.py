"""`fix`: repair an ONNX file, and write it only if the repair is proven."""

import os
from pathlib import Path

from rope_export.core.errors import RequestError
from rope_export.core.scenarios import Step
from rope_export.core.targets import Target
from rope_export.jobs.repair import RepairJob
from rope_export.onnx_files.example_inputs import read_examples
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.output_kinds import written_by
from rope_export.onnx_files.reading import open_file
from rope_export.onnx_files.writing import Draft
from rope_export.request.against import load_against
from rope_export.request.gate import Gate, Shape, require_sizes_suit
from rope_export.request.options import FixOptions, taking
from rope_export.system.files import scratch_beside
from rope_export.system.protection import writing
from rope_export.system.stages import stage
from rope_export.verdict.results import Report


@taking(FixOptions)
def fix(options: FixOptions) -> Report:
    """Write `output` if it agrees with `file` over the sweep and passes `check`. `file` is never changed.

    Raises RequestError where the command line ends with status 2.
    """
    gate, shape, destination = Gate.of(options), Shape.of(options), Path(options.output)
    outputs = [(destination, written_by("fix"))]
    with writing(outputs, options.force), scratch_beside(destination) as scratch:
        report, draft = _repair(options, gate, shape, scratch)
        if report.passed and draft:
            report.written += draft.publish(destination)
    return report.after_running("fix")


def _repair(options: FixOptions, gate: Gate, shape: Shape, scratch: Path) -> tuple[Report, Draft | None]:
    examples, size = read_examples(options.inputs), shape.model_size()
    stage(f"Reading {os.fspath(options.file)}")
    source, _ = open_file(Path(options.file), scratch)
    against, feeder = load_against(options, source.model, [size] if size else [], examples)
    fixed = _fixed_step(shape, feeder.signature, gate.target)
    return RepairJob(options, gate, source, feeder, against, fixed, scratch, examples).best_attempt()


def _fixed_step(shape: Shape, signature: Signature, target: Target) -> Step | None:
    """The sizes to fix the file at."""
    size = shape.model_size()
    if size is None:
        if target.static and not signature.static:
            option = "--grid HxW" if signature.two_dimensional else "--length N"
            option = f"{option} and --past N" if signature.decodes else option
            raise RequestError(f"Target {target.name} takes fixed sizes only.", f"Add {option}.")
        return None
    if signature.takes_grid:
        raise RequestError(
            "The file takes its grid as an input, so its sizes cannot be fixed.",
            "Export it again with --grid.",
        )
    require_sizes_suit([size], signature.two_dimensional, signature, in_one_step=True)
    if shape.batch and (fitted := signature.fitted(size)).batch != shape.batch:
        raise RequestError(f"The file's batch is fixed at {fitted.batch}.", "Leave out --batch.")
    own = signature.fixed("past")
    if shape.past and not signature.decodes:
        raise RequestError(
            "--past is the length of a decoder's cache, and the file takes none.", "Leave it out."
        )
    if shape.past and own not in (None, shape.past):
        raise RequestError(f"The file's past is fixed at {own}.", "Leave out --past.")
    if signature.decodes and not (shape.past or own):
        raise RequestError(
            "The file is a decoder, and with its past fixed at 0 it could not generate.",
            "Add --past N: the most tokens that come before a step.",
        )
    return Step(signature.fitted(size), past=shape.past or own or 0)
