"""`fix`: repair an ONNX file, and write it only if the repair is proven."""

import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from rope_export.api.checking import model_for, require_runnable, require_sizes_suit
from rope_export.api.shapes import Shape
from rope_export.core import codes
from rope_export.core.errors import RequestError, RunError
from rope_export.core.files import require_writable, scratch_beside
from rope_export.core.findings import finding
from rope_export.core.results import Report
from rope_export.core.sizes import Grid, Size, parse_max_position
from rope_export.core.targets import Target, parse_target
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OpenModel, copy_of, data_files, opened, read_model
from rope_export.onnx_files.writing import Draft, write_draft
from rope_export.rewrite.pipeline import repair, tracer_elsewhere
from rope_export.rules.everything import rule_findings
from rope_export.runtimes.providers import available_provider
from rope_export.verification.inspection import add_ruined_angles, file_subject
from rope_export.verification.original import (
    BEFORE,
    baseline,
    compare,
    frugal_session,
    probes_for,
    wave_count,
)
from rope_export.verification.running import FileRunner
from rope_export.verification.whole_model import arithmetic_unit

if TYPE_CHECKING:
    from rope_export.backbones.loading import Model

FROZEN_THRESHOLD = (
    "The file's frequencies are fixed. If its model uses dynamic or longrope scaling, the threshold was "
    "frozen at export, which the file alone can neither show nor mend: use `rope-export backbone`."
)
CANNOT_RUN = "A file that does not run cannot be repaired. Export the model with `rope-export backbone`."


def fix(
    file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str = "portable",
    provider: str = "cpu",
    grid: str | Grid | None = None,
    length: int | None = None,
    batch: int | None = None,
    max_position: int | None = None,
    against: "Model | None" = None,
    part: str | None = None,
    ignore: str | Iterable[str] = (),
) -> Report:
    """Write `output` if it agrees with `file` over the sweep and passes `check`. `file` is never changed."""
    path, destination, ignored = Path(file), Path(output), codes.parse_ignored(ignore)
    aim, runtime, last = parse_target(target), available_provider(provider), parse_max_position(max_position)
    size = Shape.of(grid, length, batch).model_size()
    require_writable([destination], [path, against if isinstance(against, str | os.PathLike) else path])
    with scratch_beside(destination) as scratch:
        (work := scratch / "work").mkdir()
        source = opened(read_model(path), work)
        require_writable([destination], data_files(source.model))
        size = _settled(size, batch, Feeder(source.model), aim)
        backbone = None if against is None else model_for(source, against, part)
        original, subject = (
            OpenModel(copy_of(source.model), source.folder),
            file_subject(os.fspath(file), source.model, runtime.name, aim),
        )
        unit, report = arithmetic_unit(source.model, runtime), Report()
        try:
            # The rewrites rely on a graph that the runtime accepts.
            frugal_session(original)
            with ExitStack() as stack:
                report = repair(source, subject, aim, size, last, tracer_elsewhere(stack))
            feeder = Feeder(source.model)
            require_runnable(feeder, runtime)
            same_angles = runtime.name == "cpu" and wave_count(original.model) == wave_count(source.model)
            before = baseline(original, feeder, probes_for(feeder), unit, same_angles)
        except RunError as error:
            report.add_finding(
                subject, finding(codes.RUN_FAILED, f"The file does not run: {error}", remedy=CANNOT_RUN)
            )
            return report.ignore(ignored)
        (drafts := scratch / "draft").mkdir()
        if report.changed or source.folder != work:
            draft = write_draft(source, drafts / destination.name, external=source.folder != work)
        else:
            draft = Draft(shutil.copyfile(path, drafts / destination.name))
        with FileRunner(draft.path, source.model, runtime, subject, report) as runner:
            compare(runner, feeder, before, unit)
            report.require_comparison(subject, BEFORE)
            if backbone:
                from rope_export.verification.gate import Gate

                Gate(backbone, source.model, runner, unit).run(report, [])
        del before
        for found in rule_findings(draft.path, source.model, aim):
            report.add_finding(subject, found)
        try:
            add_ruined_angles(source, subject, aim.fp16_only or runtime.fp16_only, report)
        except RunError as error:
            report.notes.append(f"The search for large angles was not run. {error}")
        if not backbone and any(rope.frequencies for rope in report.ropes) and not feeder.two_dimensional:
            report.notes.append(FROZEN_THRESHOLD)
        if not report.changed:
            report.notes.append("There was nothing to change.")
        if report.ignore(ignored).passed:
            report.written += draft.publish(destination)
    return report


def _settled(size: Size | None, batch: int | None, feeder: Feeder, target: Target) -> Size | None:
    if size is None:
        if target.static and not feeder.static:
            option = "--grid HxW" if feeder.two_dimensional else "--length N"
            raise RequestError(f"Target {target.name} takes fixed sizes only.", f"Add {option}.")
        return None
    if feeder.takes_grid:
        raise RequestError(
            "The file takes its grid as an input, so its sizes cannot be fixed.",
            "Export it again with --grid.",
        )
    require_sizes_suit([size], feeder.two_dimensional, feeder)
    if batch and (fitted := feeder.fitted(size)).batch != batch:
        raise RequestError(f"The file's batch is fixed at {fitted.batch}.", "Leave out --batch.")
    return feeder.fitted(size)
