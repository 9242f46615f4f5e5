"""`verify`: build, export, inspect, run and diff."""

from collections.abc import Sequence
from typing import Any

from rope_export.core.dtypes import DTYPES, parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.core.packing import Packing
from rope_export.core.sizes import Grid, Size, counted
from rope_export.graphs.plan import GraphKind, Plan
from rope_export.jobs.rope_graph import Job, max_position_for, parse_graph
from rope_export.request.gate import Gate, asked_sizes, is_packed, several
from rope_export.request.options import Progress, VerifyOptions
from rope_export.sources.resolve import Source, load, load_builtin, select
from rope_export.sources.spec_file import builtin_texts
from rope_export.sources.variant import Variant
from rope_export.system.api_lock import exclusive
from rope_export.system.stages import stage
from rope_export.system.workers import core_count, run_all
from rope_export.verdict.results import CaseResult, Report, combined

# Where sizes must be fixed, each one is an export of its own.
FIXED_GRIDS = ((3, 5), (14, 14))
FIXED_LENGTH = 128
# Another process takes as long to start as this many graphs take to verify.
GRAPHS_PER_PROCESS = 3


@exclusive
def verify(*sources: Source | Sequence[Source], **keywords: Any) -> Report:
    """Verify the graphs of every RoPE in `sources`, or of every built-in. The keywords are `VerifyOptions`.

    A source or dtype that was named and that the target cannot take is a `RequestError`. One that
    was only implied is listed as `not_run`.
    """
    names: list[Any] = [
        name for each in sources for name in (each if isinstance(each, list | tuple) else [each])
    ]
    options = VerifyOptions(names, **keywords)
    dtypes = list(dict.fromkeys(parse_dtype(name) for name in several(options.dtype)))
    asked, gate, kind = asked_sizes(options), Gate.of(options), parse_graph(options.graph)
    target, provider, packed = gate.target, gate.provider, is_packed(options.layout)
    grids, lengths = (
        [size.grid for size in asked if size.grid],
        [size.tokens for size in asked if not size.grid],
    )
    variants = _variants(names, options.part, options.layer_type)
    _require_sizes_apply(variants, grids, lengths)

    jobs, not_run = [], []
    for variant in variants:
        sizes = _sizes(variant, kind, grids, lengths, gate.static)
        last = max_position_for(variant, target, gate.max_position, sizes)
        for dtype in dtypes or DTYPES:
            try:
                for fixed in sizes if gate.static else [None]:
                    packing = Packing(*(fixed.heads, fixed.kv_heads) if fixed else (4, 2)) if packed else None
                    plan = Plan(variant, target, kind, dtype, last, fixed, packing)
                    jobs.append(Job(plan, gate, () if fixed else sizes))
            except UnsupportedError as error:
                lacks_dtype = dtype.name not in set(target.dtypes) & set(provider.dtypes)
                if dtypes if lacks_dtype else names:
                    raise error.within(variant.label) from error
                subject = variant.subject(dtype.name, provider.name, target.name, kind)
                not_run.append(CaseResult(subject, "any", "not_run", reason=str(error)))
    report = combined(_run(jobs, options.progress or (lambda done, total: None)))
    report.cases[:0] = not_run
    return report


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
    """Few heads, since a head's result does not depend on the others; a batch where it is cheap."""
    rope = variant.rope
    extents: list[tuple[int, Grid | None]]
    if rope.two_dimensional:
        prefix = max(variant.prefix_tokens, 1) if rope.kind == "grid" and kind == "apply" else 0
        extents = [(prefix + h * w, (h, w)) for h, w in grids or (FIXED_GRIDS if fixed else ())]
    else:
        extents = [(tokens, None) for tokens in lengths or ([FIXED_LENGTH] if fixed else [])]
    return tuple(
        Size(tokens, grid, batch=2, heads=2) if tokens <= 4096 else Size(tokens, grid)
        for tokens, grid in extents
    )


def _run(jobs: Sequence[Job], progress: Progress) -> list[Report]:
    finished: list[Report] = []

    def count(result: Report) -> None:
        finished.append(result)
        progress(len(finished), len(jobs))
        if len(finished) % -(-len(jobs) // 10) == 0:
            stage(f"Verified {len(finished)} of {counted(len(jobs), 'graph')}")

    stage(f"Exporting and verifying {counted(len(jobs), 'graph')}")
    progress(0, len(jobs))
    processes = min(core_count(), -(-len(jobs) // GRAPHS_PER_PROCESS))
    return run_all(Job.verify, jobs, processes, count)
