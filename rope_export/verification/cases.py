"""The sweep: sizes and positions chosen so that each known way of being wrong shows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rope_export.core.dtypes import Arrays
from rope_export.core.sizes import Grid, Size
from rope_export.graphs.plan import Plan, lookup_radices

Positions = NDArray[np.int64]

GRIDS = (
    Size(1, (1, 1)),
    Size(10, (1, 9), heads=2),
    Size(9, (9, 1)),
    Size(20, (3, 5), batch=3, heads=4, kv_heads=2),
    Size(20, (5, 3), batch=2, heads=2),
    Size(201, (14, 14), heads=2),
    Size(3073, (64, 48), heads=2),
)
SHORT = Size(16, batch=2, heads=4, kv_heads=2)
LONG = Size(2048, heads=2)


@dataclass(frozen=True, eq=False)
class Case:
    size: Size
    # `[axes, batch, tokens]`, with a batch of 1 for axial. None on a grid.
    positions: Positions | None = None
    purpose: str = ""
    # An input that the graph must refuse.
    invalid: bool = False

    @property
    def label(self) -> str:
        return f"{self.size}, {self.purpose}" if self.purpose else str(self.size)

    @property
    def length(self) -> int:
        """What dynamic and longrope call the length: the largest position in the batch, plus one."""
        return 1 if self.positions is None else int(self.positions.max()) + 1


def sweep(plan: Plan, sizes: Sequence[Size] = ()) -> list[Case]:
    """The cases for the sizes given, else for the plan's fixed size, else the default sweep.

    Cases with one label are draws of one check, too many positions for a single run.
    """
    sizes = [plan.fixed] if plan.fixed else sizes
    if plan.rope.kind == "grid":
        cases = list(_grid_cases(plan, sizes))
    else:
        cases = list(_PositionCases(plan).all(sizes))
    if plan.kind == "tables" and plan.rope.two_dimensional:
        cases = [
            replace(case, size=replace(case.size, tokens=case.size.tokens - case.size.prefix, batch=1))
            for case in cases
        ]
    return cases


def _grid_cases(plan: Plan, sizes: Sequence[Size]) -> Iterator[Case]:
    side = plan.max_position + 1 if plan.has_range else math.inf
    yield from (Case(size) for size in sizes or GRIDS if size.grid and max(size.grid) <= side)
    if plan.fixed:
        return
    if isinstance(side, int) and side <= 2**16:
        if not sizes:
            yield from (Case(Size(side, grid), purpose="every lookup row") for grid in ((side, 1), (1, side)))
        yield Case(Size(side + 1, (1, side + 1)), purpose="past the range", invalid=True)
    if plan.kind == "apply":
        yield Case(Size(5, (2, 3)), purpose="too few tokens", invalid=True)


def grid_indices(grid: Grid) -> Positions:
    return np.indices(grid).reshape(2, 1, -1)


class _PositionCases:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.rope, self.last = plan, plan.rope, plan.max_position
        self.random = np.random.default_rng(0)

    def all(self, sizes: Sequence[Size]) -> Iterator[Case]:
        if sizes:
            yield from (self._from_start(size) for size in sizes)
        else:
            yield from (self._from_start(size) for size in self._default_sizes())
            yield self._ending_at(Size(1), self.last, "the last position")
        short = self.plan.fixed or SHORT
        if self.rope.kind == "axial":
            short = replace(short, grid=None)
        if self.last > 1000:
            yield self._ending_at(short, min(1000 + short.tokens, self.last), "offset")
        yield self._ending_at(short, self.last, "the last positions")
        threshold = self.rope.schedule.threshold
        if threshold:
            for length in range(threshold - 1, min(threshold + 1, self.last + 1) + 1):
                yield self._ending_at(short, length - 1, f"length {length} at threshold {threshold}")
        if threshold and threshold <= self.last:
            yield from self._lone_crossings(short, threshold)
            yield from self._spread(threshold - 1)
        yield from self._spread(self.last)
        for position, purpose in ((self.last + 1, "past the range"), (-1, "negative position")):
            positions = self._zeros(short)
            positions[-1, -1, -1] = position
            yield Case(short, positions, purpose, invalid=True)

    def _default_sizes(self) -> list[Size]:
        if self.rope.kind == "axial":
            return [replace(size, tokens=size.tokens - size.prefix) for size in GRIDS]
        return [Size(1), Size(7, batch=3, heads=4, kv_heads=2), LONG]

    def _zeros(self, size: Size) -> Positions:
        batch = 1 if self.rope.kind == "axial" else size.batch
        return np.zeros((self.rope.axis_count, batch, size.tokens), np.int64)

    def _from_start(self, size: Size) -> Case:
        if size.grid:
            return Case(size, grid_indices(size.grid) % (self.last + 1))
        return self._ending_at(size, min(size.tokens - 1, self.last), "")

    def _ending_at(self, size: Size, last: int, purpose: str) -> Case:
        """A run of positions up to `last`. Each row and each axis is rolled, so that no two are alike."""
        positions = self._zeros(size)
        for axis, row in np.ndindex(positions.shape[:2]):
            run = np.maximum(np.arange(last - size.tokens + 1, last + 1) - axis, 0)
            positions[axis, row] = np.roll(run, row + 2 * axis)
        return Case(size, positions, purpose)

    def _lone_crossings(self, size: Size, threshold: int) -> Iterator[Case]:
        """The length comes from the largest position anywhere: in any token, row or axis."""
        for axis in range(self.rope.axis_count):
            positions = self.random.integers(0, threshold, self._zeros(size).shape)
            positions[axis, -1, 0] = min(threshold + threshold // 2, self.last)
            yield Case(size, positions, "one position past the threshold")

    def _spread(self, last: int) -> Iterator[Case]:
        """Positions all over 0..last that read every row of every lookup table, on every axis."""
        wanted = [np.geomspace(1, last + 1, 96).astype(np.int64) - 1]
        for count in {last + 1, self.last + 1}:
            radices = lookup_radices(count)
            wanted += [np.arange(radix) * math.prod(radices[:level]) for level, radix in enumerate(radices)]
        values = np.unique(np.minimum(np.concatenate(wanted), last))
        size = replace(self.plan.fixed, grid=None) if self.plan.fixed else Size(len(values))
        shape = self._zeros(size).shape
        draws = math.ceil(len(values) / (shape[1] * shape[2]))
        per_axis = [np.resize(self.random.permutation(values), (draws, *shape[1:])) for _ in range(shape[0])]
        for positions in np.stack(per_axis, axis=1):
            yield Case(size, positions, f"spread over 0..{last}")


def feeds_for(plan: Plan, case: Case) -> Arrays:
    size, feeds = case.size, {}
    random = np.random.default_rng([size.tokens, case.length % 2**32])
    for name, (dtype, _) in plan.inputs.items():
        if name == "grid":
            feeds[name] = np.array(size.grid, dtype)
        elif name == "position_ids":
            assert case.positions is not None
            feeds[name] = position_ids(plan.rope.kind, case.positions).astype(dtype, order="C")
        else:
            shape = (
                size.batch,
                size.heads if name == "q" else size.kv_heads,
                size.tokens,
                plan.rope.layout.head_dim,
            )
            feeds[name] = random.standard_normal(shape, np.float32).astype(dtype, copy=False)
    return feeds


def position_ids(kind: str, positions: Positions) -> Positions:
    """From `[axes, batch, tokens]` to the shape of the graph's input."""
    if kind == "axial":
        return positions[:, 0].T
    return positions if kind == "mrope" else positions[0]
