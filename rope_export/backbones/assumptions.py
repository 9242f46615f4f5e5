"""Sizes at which a trace's own assumptions fail. There the model takes a branch that no graph holds."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rope_export.backbones.axes import lengths_of
from rope_export.core.dtypes import Dims
from rope_export.core.sizes import Size
from rope_export.graphs.plan import MIN_SEQUENCE_POSITIONS

MAX_SIDE, MAX_BATCH = 256, 64
# Axes that grow with the tokens.
LIKE = {"past": "tokens", "total": "tokens", "patches": "area", "merged_patches": "area"}


def sizes_past_assumptions(
    program: torch.export.ExportedProgram, dims: Mapping[str, Dims], traced: Size
) -> list[Size]:
    """For each assumption, the smallest size tried that breaks it."""
    names = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    axes = [
        (length.node, role.split("_x_"))
        for example, shape in zip(examples, dims.values(), strict=True)
        for length, role in zip(example.shape, shape, strict=True)
        if isinstance(length, torch.SymInt) and isinstance(role, str)
    ]
    if not axes:
        return []
    unbroken, found = set(_assumptions(program, axes[0][0].shape_env)), []
    for size in _ladder(traced):
        scale = {role: length / lengths_of(traced)[role] for role, length in lengths_of(size).items()}
        scale["area"] = size.tokens / traced.tokens
        values = {
            axis.expr: round(axis.hint * math.prod(scale.get(LIKE.get(role, role), 1) for role in roles))
            for axis, roles in axes
        }
        if broken := {each for each in unbroken if str(each.xreplace(values)) == "False"}:
            unbroken -= broken
            found.append(size)
    return found


def _assumptions(program: torch.export.ExportedProgram, shapes: Any) -> Iterator[Any]:
    yield from (guard.expr for guard in shapes.guards)
    yield from (check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks)
    for symbol, bounds in program.range_constraints.items():
        yield from (symbol >= bounds.lower, symbol <= bounds.upper)


def _ladder(traced: Size) -> list[Size]:
    """From 2 up: the sweep has sizes of 1 already."""

    def steps(last: int) -> list[int]:
        return np.unique(np.geomspace(2, last, 8 * last.bit_length()).round()).astype(int).tolist()

    batch = min(traced.batch, 2)
    if traced.grid:
        grids = [grid for n in steps(MAX_SIDE) for grid in ((n, n), (n, 2), (2, n))]
        sizes = [Size(h * w, (h, w), batch) for h, w in grids]
    else:
        sizes = [Size(tokens, batch=batch) for tokens in steps(MIN_SEQUENCE_POSITIONS)]
    sizes += [Size(traced.tokens, traced.grid, each) for each in steps(MAX_BATCH) if traced.batch > 1]
    return sorted(sizes, key=lambda size: size.tokens * size.batch)
