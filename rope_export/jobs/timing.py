"""Plans `bench`, and times a RoPE: our graphs of it are verified, and then run beside the stock export."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from rope_export.core.dtypes import BF16, Arrays, DType, parse_dtype
from rope_export.core.errors import RequestError, missing_extra
from rope_export.core.packing import Packing
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Grid, Size, in_range, parse_grid
from rope_export.core.targets import parse_target
from rope_export.graphs.plan import Plan
from rope_export.jobs.rope_graph import GraphJob, max_position_for
from rope_export.request.gate import Gate
from rope_export.request.options import BenchOptions, several
from rope_export.request.sizes import FixedSizes
from rope_export.runtimes.providers import Provider, available_provider
from rope_export.sources.hub import is_hub_id
from rope_export.sources.resolve import load, load_builtin
from rope_export.sources.spec_file import builtin_texts
from rope_export.sources.variant import Variant
from rope_export.system.files import scratch_folder
from rope_export.system.stages import stage
from rope_export.verdict.results import Report, Timing, combined

STANDARD_WORK = (
    ("dinov3-vits16", FixedSizes(grid=(14, 14))),
    ("dinov3-vits16", FixedSizes(grid=(64, 64))),
    ("llama-3.1", FixedSizes(length=1)),
    ("llama-3.1", FixedSizes(length=512)),
    ("tarflow", FixedSizes(grid=(32, 32), heads=6, kv_heads=6)),
)
DEFAULT_GRID = (32, 32)
DEFAULT_LENGTH = 512
TARGETS = ("portable", "fused")
MAX_THREADS = 1024


def plan_races(options: BenchOptions) -> list[Callable[[], Report]]:
    """Return a function for each model or RoPE, which times it. Raises RequestError if the request is bad."""
    dtype = parse_dtype(options.dtype)
    provider = available_provider(options.provider or "cpu")
    if provider.name not in ("cpu", "cuda") or dtype == BF16:
        raise RequestError(
            f"bench cannot time {dtype.name} on {provider.name}.", "Use fp32 or fp16, on cpu or cuda."
        )
    in_range("--threads", options.threads, 1, MAX_THREADS)
    if not options.sources and (options.grid or options.length or options.part or options.layer_type):
        raise RequestError("The standard work has its own sizes and RoPEs.", "Name a source.")

    names = [os.fspath(source) for source in options.sources]
    models = [] if options.rope_only else [name for name in names if _is_model(name)]
    ropes = [name for name in names if name not in models]
    for target in map(parse_target, several(options.target)):
        if not models or target.has_vendor:
            raise RequestError(
                f"bench cannot time that for {target.name}.",
                "--target is for a whole model: portable, fused, onnxruntime or genai.",
            )
    if models and options.layer_type:
        raise RequestError("A whole model is timed with all its layers.", "Add --rope-only.")

    races: list[Callable[[], Report]] = [partial(_race_model, name, options) for name in models]
    if ropes or not models:
        races += _rope_races(ropes, options, dtype, provider)
    return races


def _is_model(name: str) -> bool:
    """Tell whether a source is a folder, an id or a function. A built-in goes before a folder of its name."""
    if os.path.isfile(name) or name.lower() in builtin_texts():
        return False
    return os.path.isdir(name) or is_hub_id(name) or ".py:" in name


def _race_model(name: str, options: BenchOptions) -> Report:
    # This imports torch, which a bad request should not have to wait for.
    from rope_export.jobs.model_timing import ModelRace

    with scratch_folder() as scratch:
        return ModelRace(name, options, scratch).run()


def _rope_races(
    sources: Sequence[str], options: BenchOptions, dtype: DType, provider: Provider
) -> Iterator[Callable[[], Report]]:
    for package in ("transformers", "onnxslim"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra("bench", package, "bench")
    variants = []
    for source in sources:
        variants += load(source, part=options.part, layer_type=options.layer_type)
    grid = None if options.grid is None else parse_grid(options.grid)
    for variant, size in _work(variants, grid, options.length):
        yield partial(_race_rope, _jobs(variant, size, dtype, provider), options)


def _jobs(variant: Variant, size: Size, dtype: DType, provider: Provider) -> list[GraphJob]:
    last = max_position_for(variant, parse_target(TARGETS[0]), None, [size])
    plans = [Plan(variant, parse_target(target), "apply", dtype, last) for target in TARGETS]
    plans += [replace(plan, packing=Packing(size.heads, size.kv_heads)) for plan in plans]
    if variant.rope.kind == "grid":
        # With a fixed grid, the tables are constants.
        plans.append(replace(plans[-1], fixed=size))
    return [GraphJob(plan, Gate(plan.target, provider, None, []), (size,)) for plan in plans]


def _work(
    variants: Sequence[Variant], grid: Grid | None, length: int | None
) -> Iterator[tuple[Variant, Size]]:
    """Yield each RoPE with the size at which it is timed. With no RoPE given, yield the standard work."""
    for_grids = FixedSizes(grid=grid or DEFAULT_GRID)
    for_sequences = FixedSizes(length=DEFAULT_LENGTH if length is None else length)
    work = [(variant, for_grids if variant.rope.two_dimensional else for_sequences) for variant in variants]
    if not work:
        work = [(load_builtin(name)[0], sizes) for name, sizes in STANDARD_WORK]
    for variant, sizes in work:
        size = sizes.fixed_size(variant, "apply")
        assert size is not None
        yield variant, size


def _step(plan: Plan, size: Size) -> Step:
    if plan.rope.kind == "grid":
        return Step(size)
    return Step(size, Step(size).positions_on(plan.rope.axis_count)[:, :1])


def _race_rope(jobs: Sequence[GraphJob], options: BenchOptions) -> Report:
    """Verify our graphs of one RoPE, and time them and their rivals in turns."""
    from rope_export.benchmark.contenders import STOCK, Contender, Rivals
    from rope_export.benchmark.timing import median_seconds, runner

    plan = jobs[0].plan
    [size] = jobs[0].sizes
    stage(f"Timing {plan.variant.label} at {size}")
    rivals = Rivals(plan, _step(plan, size))
    contenders = list(rivals.stock_exports())

    reports = []
    for job in jobs:
        content, report = job.build_and_verify()
        reports.append(report)
        if report.passed:
            contenders.append(Contender(_name_of(job.plan), content, _feeds_of(job.plan, rivals.feeds)))
        else:
            contenders.append(Contender(_name_of(job.plan), content, None, remark="failed verification"))
    contenders += [rivals.kernel(), rivals.kernel(Packing(size.heads, size.kv_heads)), rivals.copy()]

    runners = {}
    for contender in contenders:
        if contender.feeds:
            runners[contender.name] = runner(
                contender.content, contender.feeds, jobs[0].gate.provider.name, options.threads
            )
    medians = median_seconds(runners, options.seconds)

    report = combined(reports)
    work = (
        f"{plan.variant.label}, {size}, {size.heads} + {size.kv_heads} heads of {plan.rope.layout.head_dim}"
    )
    for contender in contenders:
        median = medians.get(contender.name)
        speedup = medians[STOCK] / median if median and STOCK in medians else None
        report.timings.append(Timing(work, contender.name, median, speedup, contender.remark))
    return report


def _name_of(plan: Plan) -> str:
    words = [plan.target.name]
    if plan.packing:
        words.append("packed")
    if plan.fixed:
        words.append("fixed")
    return ", ".join(words)


def _feeds_of(plan: Plan, all_feeds: Arrays) -> Arrays:
    feeds = {name: all_feeds[name] for name in plan.inputs}
    return plan.packing.packed(feeds) if plan.packing else feeds
