"""`bench`: time our graphs beside the stock export."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rope_export.core.dtypes import BF16, parse_dtype
from rope_export.core.errors import RequestError, missing_extra
from rope_export.core.packing import Packing
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Grid, Size, parse_grid
from rope_export.core.targets import parse_target
from rope_export.graphs.plan import Plan
from rope_export.jobs.rope_graph import Job, max_position_for
from rope_export.request.gate import Gate, Shape
from rope_export.request.options import BenchOptions
from rope_export.runtimes.providers import available_provider
from rope_export.sources.resolve import Source, load, load_builtin
from rope_export.sources.variant import Variant
from rope_export.system.api_lock import exclusive
from rope_export.system.stages import stage
from rope_export.verdict.results import Report, Timing, combined

STANDARD_WORK = (
    ("dinov3-vits16", Shape(grid=(14, 14))),
    ("dinov3-vits16", Shape(grid=(64, 64))),
    ("llama-3.1", Shape(length=1)),
    ("llama-3.1", Shape(length=512)),
    ("tarflow", Shape(grid=(32, 32), heads=6, kv_heads=6)),
)
DEFAULT_GRID, DEFAULT_LENGTH = (32, 32), 512
TARGETS = ("portable", "fused")


@exclusive
def bench(*sources: Source, **keywords: Any) -> Report:
    """Verify and time each RoPE's portable and fused graphs. The keywords are `BenchOptions`."""
    options = BenchOptions(sources, **keywords)
    dtype, provider = parse_dtype(options.dtype), available_provider(options.provider or "cpu")
    grid, length, part, layer_type = options.grid, options.length, options.part, options.layer_type
    if provider.name not in ("cpu", "cuda") or dtype == BF16:
        raise RequestError(
            f"bench cannot time {dtype.name} on {provider.name}.", "Use fp32 or fp16, on cpu or cuda."
        )
    for package in ("transformers", "onnxslim"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra("bench", package, "bench")
    if not sources and (grid or length or part or layer_type):
        raise RequestError("The standard work has its own sizes and RoPEs.", "Name a source.")
    variants = [variant for source in sources for variant in load(source, part=part, layer_type=layer_type)]
    work = list(_work(variants, None if grid is None else parse_grid(grid), length))
    reports = []
    for done, (variant, size) in enumerate(work):
        if options.progress:
            options.progress(done, len(work))
        stage(f"Timing {variant.label} at {size}")
        last = max_position_for(variant, parse_target(TARGETS[0]), None, [size])
        plans = [Plan(variant, parse_target(target), "apply", dtype, last) for target in TARGETS]
        plans += [replace(plan, packing=Packing(size.heads, size.kv_heads)) for plan in plans]
        # A grid's tables then are constants.
        plans += [replace(plans[-1], fixed=size)] if variant.rope.kind == "grid" else []
        jobs = [Job(plan, Gate(plan.target, provider, None, []), (size,)) for plan in plans]
        reports.append(_race(jobs, options.seconds))
    return combined(reports)


def _work(
    variants: Sequence[Variant], grid: Grid | None, length: int | None
) -> Iterator[tuple[Variant, Size]]:
    asked = Shape(grid=grid or DEFAULT_GRID), Shape(length=DEFAULT_LENGTH if length is None else length)
    shaped = [(variant, asked[not variant.rope.two_dimensional]) for variant in variants]
    for variant, shape in shaped or [(load_builtin(name)[0], shape) for name, shape in STANDARD_WORK]:
        size = shape.fixed_size(variant, "apply")
        assert size is not None
        yield variant, size


def _step(plan: Plan, size: Size) -> Step:
    if plan.rope.kind == "grid":
        return Step(size)
    return Step(size, Step(size).positions_on(plan.rope.axis_count)[:, :1])


def _race(jobs: Sequence[Job], seconds: float) -> Report:
    from rope_export.benchmark.contenders import STOCK, Contender, Rivals
    from rope_export.benchmark.timing import median_seconds, runner

    plan, provider, (size,) = jobs[0].plan, jobs[0].gate.provider, jobs[0].sizes
    rivals, results = Rivals(plan, _step(plan, size)), []
    contenders = list(rivals.stock_exports())
    for job in jobs:
        content, result = job.build_and_verify()
        results.append(result)
        own, feeds = job.plan, {name: rivals.feeds[name] for name in job.plan.inputs}
        name = own.target.name + (", packed" if own.packing else "") + (", fixed" if own.fixed else "")
        ours = Contender(name, content, own.packing.packed(feeds) if own.packing else feeds)
        contenders.append(ours if result.passed else replace(ours, feeds=None, remark="failed verification"))
    contenders += [rivals.kernel(), rivals.kernel(Packing(size.heads, size.kv_heads)), rivals.copy()]
    runners = {
        each.name: runner(each.content, each.feeds, provider.name) for each in contenders if each.feeds
    }
    report = combined(results)
    medians = median_seconds(runners, seconds)
    work = (
        f"{plan.variant.label}, {size}, {size.heads} + {size.kv_heads} heads of {plan.rope.layout.head_dim}"
    )
    for each in contenders:
        median = medians.get(each.name)
        speedup = medians[STOCK] / median if median and STOCK in medians else None
        report.timings.append(Timing(work, each.name, median, speedup, each.remark))
    return report
