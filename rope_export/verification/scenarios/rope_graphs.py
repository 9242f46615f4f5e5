"""Makes the scenarios for a graph of the RoPE alone.

The *sweep* is its sizes and positions, which are chosen so that each known way of being wrong shows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rope_export.core.scenarios import Positions, Scenario, Step, grid_indices
from rope_export.core.sizes import Size
from rope_export.core.trial_sizes import ROPE_GRAPH, ROPE_GRAPH_POSITIONS
from rope_export.graphs.plan import Plan, lookup_radices
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.signature import Role, Signature, TensorInfo

LONGEST_TRIED_SIDE = 2**16
OFFSET = 1000
SPREAD_SAMPLES = 96


def _scenario(steps: Sequence[Step], purpose: str = "", invalid: bool = False) -> Scenario:
    """Return one check. Several steps are draws of it, where it has too many positions for a single run."""
    size = steps[0].size
    label = f"{size}, {purpose}" if purpose else str(size)
    return Scenario(label, tuple(steps), invalid, asked=not invalid)


def sweep(plan: Plan, sizes: Sequence[Size] = ()) -> list[Scenario]:
    """Return the scenarios for the plan's fixed size, or else for `sizes`, or else for the default sizes."""
    if plan.fixed:
        sizes = [plan.fixed]
    if plan.rope.kind == "grid":
        scenarios = list(_grid_scenarios(plan, sizes))
    else:
        scenarios = list(_PositionScenarios(plan).all(sizes))

    packing = plan.packing
    if packing is None:
        return scenarios
    packed = []
    for scenario in scenarios:
        steps = tuple(replace(step, size=packing.fitted(step.size)) for step in scenario.steps)
        packed.append(replace(scenario, steps=steps))
    return packed


def _as_taken(plan: Plan, size: Size) -> Size:
    """Return the size as the graph takes it. A grid's tables have no batch, and no rows for prefix tokens."""
    if plan.kind == "tables" and plan.rope.two_dimensional:
        return replace(size, tokens=size.tokens - size.prefix, batch=1)
    return size


def _grid_scenarios(plan: Plan, sizes: Sequence[Size]) -> Iterator[Scenario]:
    side = plan.max_position + 1 if plan.has_range else math.inf
    for size in sizes or ROPE_GRAPH.grids:
        if size.grid and max(size.grid) <= side:
            yield _scenario([Step(_as_taken(plan, size))])
    if plan.fixed:
        return
    if isinstance(side, int) and side <= LONGEST_TRIED_SIDE:
        if not sizes:
            for grid in ((side, 1), (1, side)):
                yield _scenario([Step(Size(side, grid))], "every lookup row")
        yield _scenario([Step(Size(side + 1, (1, side + 1)))], "past the range", invalid=True)
    if plan.kind == "apply":
        yield _scenario([Step(Size(5, (2, 3)))], "too few tokens", invalid=True)


class _PositionScenarios:
    """Makes the scenarios for a graph that takes its positions as an input."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.rope = plan.rope
        self.last = plan.max_position
        self.random = np.random.default_rng(0)

    def all(self, sizes: Sequence[Size]) -> Iterator[Scenario]:
        if sizes:
            yield from (self._from_start(size) for size in sizes)
        else:
            yield from (self._from_start(size) for size in self._default_sizes())
            yield self._ending_at(Size(1), self.last, "the last position")

        short = self.plan.fixed or ROPE_GRAPH_POSITIONS
        if self.rope.kind == "axial":
            short = replace(short, grid=None)
        if self.last > OFFSET:
            yield self._ending_at(short, min(OFFSET + short.tokens, self.last), "offset")
        yield self._ending_at(short, self.last, "the last positions")

        threshold = self.rope.schedule.threshold
        if threshold:
            for length in range(threshold - 1, min(threshold + 1, self.last + 1) + 1):
                yield self._ending_at(short, length - 1, f"length {length} at threshold {threshold}")
        if threshold and threshold <= self.last:
            yield self._lone_crossings(short, threshold)
            yield self._spread(threshold - 1)
        yield self._spread(self.last)

        for position, purpose in ((self.last + 1, "past the range"), (-1, "negative position")):
            positions = self._zeros(short)
            positions[-1, -1, -1] = position
            yield self._of(short, [positions], purpose, invalid=True)

    def _of(
        self, size: Size, draws: Iterable[Positions], purpose: str = "", invalid: bool = False
    ) -> Scenario:
        size = _as_taken(self.plan, size)
        steps = [Step(size, positions, seed=int(positions.max()) % 2**32) for positions in draws]
        return _scenario(steps, purpose, invalid)

    def _default_sizes(self) -> list[Size]:
        if self.rope.kind == "axial":
            return [replace(size, tokens=size.tokens - size.prefix) for size in ROPE_GRAPH.grids]
        return list(ROPE_GRAPH.lengths)

    def _zeros(self, size: Size) -> Positions:
        batch = 1 if self.rope.kind == "axial" else size.batch
        return np.zeros((self.rope.axis_count, batch, size.tokens), np.int64)

    def _from_start(self, size: Size) -> Scenario:
        if size.grid:
            return self._of(size, [grid_indices(size.grid) % (self.last + 1)])
        return self._ending_at(size, min(size.tokens - 1, self.last), "")

    def _ending_at(self, size: Size, last: int, purpose: str) -> Scenario:
        """Return a run of positions up to `last`. Each row and axis is rolled, so that no two are alike."""
        positions = self._zeros(size)
        for axis, row in np.ndindex(positions.shape[:2]):
            run = np.maximum(np.arange(last - size.tokens + 1, last + 1) - axis, 0)
            positions[axis, row] = np.roll(run, row + 2 * axis)
        return self._of(size, [positions], purpose)

    def _lone_crossings(self, size: Size, threshold: int) -> Scenario:
        """Return a draw for each axis, in which a single position is past the threshold.

        The length comes from the largest position anywhere: in any token, row or axis.
        """
        draws = self.random.integers(0, threshold, (self.rope.axis_count, *self._zeros(size).shape))
        for axis, positions in enumerate(draws):
            positions[axis, -1, 0] = min(threshold + threshold // 2, self.last)
        return self._of(size, draws, "one position past the threshold")

    def _spread(self, last: int) -> Scenario:
        """Return positions all over 0..last that read every row of every lookup table, on every axis."""
        wanted = [np.geomspace(1, last + 1, SPREAD_SAMPLES).astype(np.int64) - 1]
        for count in {last + 1, self.last + 1}:
            radices = lookup_radices(count)
            starts = [np.arange(radix) * math.prod(radices[:level]) for level, radix in enumerate(radices)]
            # Just under a digit's boundary, a runtime that divides through floats takes the next row.
            wanted += [*starts, *(array[1:] - 1 for array in starts[1:])]
        values = np.unique(np.minimum(np.concatenate(wanted), last))

        size = replace(self.plan.fixed, grid=None) if self.plan.fixed else Size(len(values))
        axes, batch, tokens = self._zeros(size).shape
        draws = math.ceil(len(values) / (batch * tokens))
        per_axis = [np.resize(self.random.permutation(values), (draws, batch, tokens)) for _ in range(axes)]
        return self._of(size, np.stack(per_axis, axis=1), f"spread over 0..{last}")


def feeder_of(plan: Plan) -> Feeder:
    """Return a feeder from the plan and not from the file, so that a graph with another interface fails."""
    roles = {"q": Role.DATA, "k": Role.DATA, "grid": Role.GRID, "position_ids": Role.POSITIONS}
    position_axes = {"mrope": ("axes", "batch", "tokens"), "axial": ("tokens", "axes")}
    axes = {
        "q": ("batch", "heads", "tokens", ""),
        "k": ("batch", "kv_heads", "tokens", ""),
        "grid": ("",),
        "position_ids": position_axes.get(plan.rope.kind, ("batch", "tokens")),
    }
    inputs = []
    for name, (dtype, dims) in plan.heads_first.inputs.items():
        shape = tuple(dim if isinstance(dim, int) else None for dim in dims)
        inputs.append(TensorInfo(name, roles[name], dtype, axes[name], shape))
    return Feeder(Signature(tuple(inputs)))
