"""`export`: write one graph, once those very bytes have passed verification."""

import os
from dataclasses import dataclass
from pathlib import Path

from rope_export.api.jobs import Job, max_position_for, parse_graph
from rope_export.dtypes import parse_dtype
from rope_export.errors import RequestError
from rope_export.files import require_writable, write_whole
from rope_export.graphs.plan import GraphKind, Plan
from rope_export.reports.results import Report
from rope_export.runtimes.providers import available_provider
from rope_export.sizes import Grid, Size, in_range, parse_grid
from rope_export.sources.resolve import Source, load, only_one
from rope_export.sources.validation import MAX_HEADS
from rope_export.sources.variant import Variant
from rope_export.targets import parse_target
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
) -> Report:
    """Write `output` if the report passes. Otherwise nothing is written, and an older file stays."""
    path, kind = Path(output), parse_graph(graph)
    interface, aim, runtime = parse_dtype(dtype), parse_target(target), available_provider(provider)
    shape = _Shape(None if grid is None else parse_grid(grid), length, batch, heads, kv_heads, prefix_tokens)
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
    if report.passed:
        if test_data is not None:
            write_test_data(Path(test_data), plan)
            report.written.append(os.fspath(test_data))
        write_whole(path, content)
        report.written.append(os.fspath(output))
    return report


@dataclass(frozen=True)
class _Shape:
    grid: Grid | None
    length: int | None
    batch: int | None
    heads: int | None
    kv_heads: int | None
    prefix_tokens: int | None

    def __post_init__(self) -> None:
        limits = {"heads": (1, MAX_HEADS), "kv_heads": (1, MAX_HEADS), "prefix_tokens": (0, 4096)}
        for name, value in vars(self).items():
            option = f"--{name.replace('_', '-')}"
            if name != "grid" and value is not None:
                in_range(option, value, *limits.get(name, ()))
                if self.grid is None and self.length is None:
                    raise RequestError(
                        f"{option} {value} sets a fixed size.", "Add --grid HxW or --length N."
                    )
        if self.grid and self.length:
            raise RequestError("--grid and --length both set the size.", "Give one of them.")

    def fixed_size(self, variant: Variant, kind: GraphKind) -> Size | None:
        rope = variant.rope
        if self.grid and not rope.two_dimensional:
            raise RequestError(f"{variant.label} has no grid.", "Use --length N.")
        if self.length and rope.kind == "grid":
            raise RequestError(f"{variant.label} takes a grid, not a length.", "Use --grid HxW.")
        has_prefix = rope.kind == "grid" and kind == "apply"
        if self.prefix_tokens and not has_prefix:
            raise RequestError("--prefix-tokens is for DINOv3 and TarFlow apply graphs.", "Leave it out.")
        prefix = variant.prefix_tokens if self.prefix_tokens is None else self.prefix_tokens
        tokens = self.grid[0] * self.grid[1] + prefix * has_prefix if self.grid else self.length
        if tokens is None:
            return None
        if kind == "tables":
            return Size(tokens, self.grid, 1 if rope.two_dimensional else self.batch or 1)
        heads = self.heads or variant.heads
        return Size(tokens, self.grid, self.batch or 1, heads, self.kv_heads or min(variant.kv_heads, heads))
