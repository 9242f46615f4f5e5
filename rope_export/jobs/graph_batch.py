"""The steps of `verify`: a job for each RoPE, type and size, and their run on every core."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rope_export.core.dtypes import DTYPES, DType, parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.core.packing import Packing
from rope_export.core.sizes import Grid, Size, counted
from rope_export.core.trial_sizes import FIXED_ROPE_GRAPH
from rope_export.graphs.plan import GraphKind, Plan
from rope_export.jobs.rope_graph import GraphJob, max_position_for, parse_graph
from rope_export.request.gate import Gate
from rope_export.request.options import Progress, VerifyOptions, several
from rope_export.request.sizes import asked_sizes, is_packed
from rope_export.sources.resolve import Source, load, load_builtin, select
from rope_export.sources.spec_file import builtin_texts
from rope_export.sources.variant import Variant
from rope_export.system.stages import stage
from rope_export.system.workers import core_count, run_all
from rope_export.verdict.results import CaseResult, Report

# Another process takes as long to start as this many graphs take to verify.
GRAPHS_PER_PROCESS = 3
# A larger size is tried with one row and one head.
MOST_BATCHED_TOKENS = 4096


def plan_verification(options: VerifyOptions) -> tuple[list[GraphJob], list[CaseResult]]:
    """Return a job for each graph, and a case that is not run for each that the target cannot take.

    Raises:
        RequestError: The request is bad, or the target cannot take a source or a type that was named.
    """
    dtypes = list(dict.fromkeys(parse_dtype(name) for name in several(options.dtype)))
    asked = asked_sizes(options)
    gate = Gate.of(options)
    kind = parse_graph(options.graph)
    packed = is_packed(options.layout)
    grids = [size.grid for size in asked if size.grid]
    lengths = [size.tokens for size in asked if not size.grid]
    variants = _variants(options.sources, options.part, options.layer_type)
    _require_sizes_apply(variants, grids, lengths)

    jobs: list[GraphJob] = []
    not_run = []
    for variant in variants:
        sizes = _sizes(variant, kind, grids, lengths, _is_fixed(variant, gate))
        for dtype in dtypes or DTYPES:
            try:
                jobs += _jobs(variant, gate, kind, dtype, sizes, packed)
            except UnsupportedError as error:
                was_named = options.sources if gate.has_dtype(dtype) else dtypes
                if was_named:
                    raise error.within(variant.label) from error
                subject = variant.subject(dtype.name, gate.provider.name, gate.target.name, kind)
                not_run.append(CaseResult(subject, "any", "not_run", reason=str(error)))
    return jobs, not_run


def _jobs(
    variant: Variant, gate: Gate, kind: GraphKind, dtype: DType, sizes: tuple[Size, ...], packed: bool
) -> Iterator[GraphJob]:
    """Yield one job that tries every size, or one for each size if the sizes must be fixed."""
    last = max_position_for(variant, gate.target, gate.max_position, sizes)
    if not _is_fixed(variant, gate):
        packing = Packing(heads=4, kv_heads=2) if packed else None
        yield GraphJob(Plan(variant, gate.target, kind, dtype, last, None, packing), gate, sizes)
        return
    for size in sizes:
        packing = Packing(size.heads, size.kv_heads) if packed else None
        yield GraphJob(Plan(variant, gate.target, kind, dtype, last, size, packing), gate)


def _is_fixed(variant: Variant, gate: Gate) -> bool:
    return gate.static or (gate.target.static_images and variant.rope.kind == "grid")


def _variants(names: Sequence[Source], part: str | None, layer_type: str | None) -> list[Variant]:
    if names:
        return [v for name in dict.fromkeys(names) for v in load(name, part=part, layer_type=layer_type)]
    return select([variant for name in builtin_texts() for variant in load_builtin(name)], part, layer_type)


def _require_sizes_apply(variants: Sequence[Variant], grids: Sequence[Grid], lengths: Sequence[int]) -> None:
    flat = [not variant.rope.two_dimensional for variant in variants]
    if grids and all(flat):
        raise RequestError("--grid is for vision RoPE, and there is none here.", "Use --length N.")
    if lengths and not any(flat):
        raise RequestError("--length is for text RoPE, and there is none here.", "Use --grid HxW.")


def _sizes(
    variant: Variant, kind: GraphKind, grids: Sequence[Grid], lengths: Sequence[int], fixed: bool
) -> tuple[Size, ...]:
    """Return the sizes that were asked for. If there are none, fixed graphs get the usual ones."""
    rope = variant.rope
    usual = FIXED_ROPE_GRAPH.of(rope.two_dimensional) if fixed else ()
    if rope.two_dimensional:
        prefix = max(variant.prefix_tokens, 1) if rope.kind == "grid" and kind == "apply" else 0
        grids = grids or [size.grid for size in usual if size.grid]
        sizes = [Size(prefix + height * width, (height, width)) for height, width in grids]
    else:
        sizes = [Size(tokens) for tokens in lengths] or list(usual)
    # Two heads are enough, since a head's result does not depend on the others.
    return tuple(
        replace(size, batch=2, heads=2) if size.tokens <= MOST_BATCHED_TOKENS else size for size in sizes
    )


def verify_all(jobs: Sequence[GraphJob], progress: Progress) -> list[Report]:
    """Build and verify the graphs on every core, and return their reports in order."""
    finished: list[Report] = []

    def count(result: Report) -> None:
        finished.append(result)
        progress(len(finished), len(jobs))
        if len(finished) % math.ceil(len(jobs) / 10) == 0:
            stage(f"Verified {len(finished)} of {counted(len(jobs), 'graph')}")

    stage(f"Exporting and verifying {counted(len(jobs), 'graph')}")
    progress(0, len(jobs))
    processes = min(core_count(), math.ceil(len(jobs) / GRAPHS_PER_PROCESS))
    return run_all(GraphJob.verify, jobs, processes, count)
