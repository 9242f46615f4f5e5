"""`fix`: repair an ONNX file, and write it only if the repair is proven."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rope_export.api.check import model_and_feeder
from rope_export.api.options import FixOptions, taking
from rope_export.api.requests import Gate, Shape, require_runnable, require_sizes_suit
from rope_export.core import codes
from rope_export.core.dtypes import FP16
from rope_export.core.errors import RequestError, RunError
from rope_export.core.files import scratch_beside
from rope_export.core.findings import finding
from rope_export.core.protection import writing
from rope_export.core.results import Report
from rope_export.core.scenarios import Step
from rope_export.core.targets import Target
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.metadata import recorded_last_position
from rope_export.onnx_files.precision import output_precisions
from rope_export.onnx_files.reading import OpenModel, opened, read_model
from rope_export.onnx_files.signature import Signature
from rope_export.onnx_files.writing import Draft, write_draft
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.pipeline import rewrite_for
from rope_export.rewrite.rebuilding import tracer_elsewhere
from rope_export.runtimes.cutting import whole_session
from rope_export.verification.inspection import (
    apply_rules,
    file_subject,
    look_inside,
    require_reach,
    show_signature,
)
from rope_export.verification.loop import running
from rope_export.verification.model_scenarios import Reach, model_scenarios
from rope_export.verification.original import OriginalFile, sin_cos_count

FROZEN_THRESHOLD = (
    "The file's frequencies are fixed. If its model uses dynamic or longrope scaling, the threshold was "
    "frozen at export, which the file alone can neither show nor mend: use `rope-export backbone`."
)
CANNOT_LOAD = "A file that does not load cannot be repaired. Export the model with `rope-export backbone`."


@taking(FixOptions)
def fix(options: FixOptions) -> Report:
    """Write `output` if it agrees with `file` over the sweep and passes `check`. `file` is never changed.

    Raises RequestError where the command line ends with status 2.
    """
    gate, shape, destination = Gate.of(options), Shape.of(options), Path(options.output)
    with writing([destination]), scratch_beside(destination) as scratch:
        report, draft = _repair(options, gate, shape, scratch)
        if report.ignore(gate.ignored).passed and draft:
            report.written += draft.publish(destination)
    return report.after_running("fix")


def _repair(options: FixOptions, gate: Gate, shape: Shape, scratch: Path) -> tuple[Report, Draft | None]:
    path, report, size = Path(options.file), Report(), shape.model_size()
    work, drafts = scratch / "work", scratch / "draft"
    for folder in (work, drafts):
        folder.mkdir()
    source = opened(read_model(path), work)
    subject = file_subject(os.fspath(options.file), source.model, gate.provider.name, gate.target)
    model, feeder = model_and_feeder(source, options.against, options.part, [size] if size else [])
    fixed = _fixed_step(shape, feeder.signature, gate.target)
    original = replace(source, model=source.model.clone())
    try:
        # The rewrites rely on a graph that the runtime accepts.
        whole_session(original)
    except RunError as error:
        report.add_finding(
            subject, finding(codes.RUN_FAILED, f"The file does not load: {error}", remedy=CANNOT_LOAD)
        )
        return report, None
    workspace = Workspace(source, feeder, subject, report)
    with ExitStack() as stack:
        rewrite_for(workspace, gate.target, fixed, gate.max_position, tracer_elsewhere(stack))
    signature = replace(workspace.feeder.signature, last_position=recorded_last_position(source.model))
    new_feeder = replace(workspace.feeder, signature=signature)
    require_runnable(signature, gate.provider)
    if report.changed or source.folder != work:
        draft = write_draft(source, drafts / Path(options.output).name, external=source.folder != work)
    else:
        draft = Draft(shutil.copyfile(path, drafts / Path(options.output).name))
    apply_rules(draft.path, source.model, gate.target, subject, report)
    show_signature(signature, subject, report)

    grid = model.inputs.grid if model else signature.two_dimensional
    reach = Reach(gate.max_position, gate.max_position is not None and not model, long_inputs=False)
    scenarios = model_scenarios(signature, grid, [], reach)
    reference = _original_as_reference(original, feeder, source, gate, model_sets_limits=model is not None)
    reference.prepare(scenarios, fixes_past=signature.fixed("past") != feeder.signature.fixed("past"))
    with running(draft.path, source.model, gate.provider, new_feeder, subject, report) as runner:
        runner.run(scenarios, [reference])
    del reference
    if model:
        from rope_export.verification.against_model import ModelComparison

        comparison = ModelComparison(model, source, draft.path, work, gate.provider, subject)
        comparison.run(report, [fixed.size] if fixed and grid else [], gate.max_position)
    elif any(rope.frequencies for rope in report.ropes) and not grid:
        report.notes.append(FROZEN_THRESHOLD)
    look_inside(source, new_feeder, subject, gate.fp16_device, report, ropes=False)
    require_reach(gate.max_position, subject, report.ignore(gate.ignored))
    if not report.changed:
        report.notes.append("There was nothing to change.")
    return report, draft


def _original_as_reference(
    original: OpenModel, feeder: Feeder, repaired: OpenModel, gate: Gate, model_sets_limits: bool
) -> OriginalFile:
    least = FP16.roundoff if gate.provider.fp16_only else 0.0
    precisions = output_precisions(original.model, feeder.signature)
    units = {name: max(least, each.arithmetic, each.tables) for name, each in precisions.items()}
    same_angles = gate.provider.name == "cpu" and sin_cos_count(original.model) == sin_cos_count(
        repaired.model
    )
    return OriginalFile(original, feeder, units, same_angles, model_sets_limits)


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
