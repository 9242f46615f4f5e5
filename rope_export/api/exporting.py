"""`export`: write one graph, once those very bytes have passed verification."""

import os
from collections.abc import Iterable
from pathlib import Path

from rope_export.api.jobs import Job, max_position_for, parse_graph
from rope_export.api.shapes import Shape
from rope_export.core.codes import parse_ignored
from rope_export.core.dtypes import parse_dtype
from rope_export.core.files import require_writable, write_whole
from rope_export.core.results import Report
from rope_export.core.sizes import Grid
from rope_export.core.targets import parse_target
from rope_export.graphs.plan import Plan
from rope_export.runtimes.providers import available_provider
from rope_export.sources.resolve import Source, load, only_one
from rope_export.verification.device_data import require_test_data_folder, write_test_data


def export(
    source: Source,
    output: str | os.PathLike[str],
    *,
    dtype: str = "fp32",
    provider: str = "cpu",
    target: str = "portable",
    graph: str = "apply",
    grid: str | Grid | None = None,
    length: int | None = None,
    batch: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    prefix_tokens: int | None = None,
    part: str | None = None,
    layer_type: str | None = None,
    max_position: int | None = None,
    test_data: str | os.PathLike[str] | None = None,
    ignore: str | Iterable[str] = (),
) -> Report:
    """Write `output` if the report passes. Otherwise nothing is written, and an older file stays."""
    path, kind = Path(output), parse_graph(graph)
    interface, aim, runtime = parse_dtype(dtype), parse_target(target), available_provider(provider)
    shape = Shape.of(grid, length, batch, heads, kv_heads, prefix_tokens)
    ignored = parse_ignored(ignore)
    require_writable([path], [source])
    if test_data is not None:
        require_test_data_folder(Path(test_data), path)
    variant = only_one(load(source, part=part, layer_type=layer_type))
    fixed = shape.fixed_size(variant, kind)
    plan = Plan(
        variant,
        aim,
        kind,
        interface,
        max_position_for(variant, max_position, [fixed] if fixed else []),
        fixed,
    )
    content, report = Job(plan, runtime).build_and_verify()
    if report.ignore(ignored).passed:
        if test_data is not None:
            write_test_data(Path(test_data), plan)
            report.written.append(os.fspath(test_data))
        write_whole(path, content)
        report.written.append(os.fspath(output))
    return report
