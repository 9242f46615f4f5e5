"""The rewrites in their order, with a check of each rebuilt rotation where it stands."""

from contextlib import ExitStack
from functools import cache

import onnx_ir as ir
from onnx_ir.passes import common

from rope_export.core import codes
from rope_export.core.findings import finding
from rope_export.core.results import Report, Subject
from rope_export.core.sizes import Size
from rope_export.core.targets import Target
from rope_export.core.workers import Worker
from rope_export.detect.sites import Survey, describe, probe_runs, survey
from rope_export.graphs.finishing import drop_allowzero
from rope_export.onnx_files.editing import needed_values, sweep_up
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OLDEST_OPSET, OpenModel
from rope_export.rewrite.branches import fold_branches
from rope_export.rewrite.fixed_sizes import fix_sizes, fold_constants
from rope_export.rewrite.log import Log
from rope_export.rewrite.opset import raise_opset
from rope_export.rewrite.rebuilding import Rebuilder, Tracer
from rope_export.rewrite.table_batch import broadcast_tables
from rope_export.rewrite.tiles import replace_tiles
from rope_export.runtimes.cutting import watch


def trace_piece(name: str, *arguments: object) -> bytes:
    from rope_export.rewrite import pieces

    return getattr(pieces, name)(*arguments)


def tracer_elsewhere(stack: ExitStack) -> Tracer:
    """In a process that is started when first needed, so that torch's memory is free again afterwards."""
    worker = cache(lambda: stack.enter_context(Worker()))
    return lambda *arguments: worker().call(trace_piece, *arguments)


def repair(
    source: OpenModel,
    subject: Subject,
    target: Target,
    size: Size | None,
    max_position: int | None,
    tracer: Tracer = trace_piece,
) -> Report:
    """Change `source` in place."""
    model, log, report = source.model, Log(), Report()
    if model.functions:
        common.InlinePass()(model)
        log.changed.append("functions were inlined")
    needed = needed_values(model.graph)
    if size:
        fix_sizes(source, size, log)
    feeder = Feeder(model)
    runs = probe_runs(feeder)
    folds = feeder.static and (size is not None or target.static)
    for rewrite in (broadcast_tables, fold_branches, replace_tiles):
        rewrite(source, runs, log)
        sweep_up(model.graph, needed)
    found = survey(source, runs)
    report.ropes = [describe(site) for site in found.sites]
    if folds:
        fold_constants(source, log)
        sweep_up(model.graph, needed)
    opset = target.opset if target.fused else OLDEST_OPSET
    if (raised := bool(found.sites) and model.opset_imports[""] < opset) or folds:
        if raised:
            log.changed.append(f"the opset went from {model.opset_imports['']} to {opset}")
            raise_opset(model, opset)
            needed = needed_values(model.graph)
        found = survey(source, runs)
    rebuilder = Rebuilder(model, found, target, max_position, tracer)
    names = [[(region.x.name, region.y.name) for region in site.regions] for site in found.sites]
    looked_up = [rebuilder.rebuild(site, log) for site in found.sites]
    sweep_up(model.graph, needed)
    for name in _broken_rotations(source, found, names, looked_up):
        report.add_finding(
            subject, finding(codes.MISMATCH, f"The rebuilt rotation {name} gives other numbers.")
        )
    if folds:
        fold_constants(source, log)
        sweep_up(model.graph, needed)
    if not target.allowzero and (count := drop_allowzero(model)):
        log.changed.append(f"{count} Reshape nodes lost allowzero")
    report.changed, report.left_alone = log.changed, log.left_alone + found.left_alone
    return report


def _broken_rotations(
    source: OpenModel, found: Survey, names: list[list[tuple[str | None, str | None]]], looked_up: list[bool]
) -> list[str]:
    """A model's outputs may hardly depend on RoPE, so each site's first and last rotation is checked."""
    values = ir.convenience.create_value_mapping(source.model.graph)
    ends = [[(values[str(x)], values[str(y)]) for x, y in (pairs[0], pairs[-1])] for pairs in names]
    if not ends:
        return []
    broken = []
    results = watch(source, found.runs, [value for pairs in ends for pair in pairs for value in pair])
    for site, pairs, exact in zip(found.sites, ends, looked_up, strict=True):
        for (before, _), (after, _) in zip(found.sightings, results, strict=True):
            phasors = site.rotation.phasors(before)
            if exact and site.schedule:
                phasors = site.schedule.phasors(before, phasors.shape[1])
            broken += [str(y.name) for x, y in pairs if not site.rotation.holds(after[x], after[y], phasors)]
    return list(dict.fromkeys(broken))
