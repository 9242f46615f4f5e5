"""transformers as the reference of a RoPE graph.

A model's own q and k go into the graph, and must come out as they did in the model. A *trial* is one such
comparison, for one layer at a sample of a step's tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.float64 import angles_of, phasors_of, rotate
from rope_export.core.margins import Margin, shares, worst_element
from rope_export.core.scenarios import Scenario, Step, grid_indices
from rope_export.core.schedules import Floats
from rope_export.graphs.plan import Plan
from rope_export.sources.upstream.capture import Observation
from rope_export.sources.upstream.oracle import oracle_of
from rope_export.sources.variant import Upstream
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verification.rope_graphs.budget import Arithmetic, per_channel
from rope_export.verification.rope_graphs.diagnosis import what_would_match
from rope_export.verification.rope_graphs.expected import coordinates
from rope_export.verification.running.reference import Reference

UPSTREAM = "transformers"
SAMPLED_TOKENS = 12
OBSERVED_HEADS = 2
OTHER_LAYOUT = (
    "The installed transformers rotates otherwise than rope-export expects of this model type. Describe the "
    "RoPE in a spec file, and report this to rope-export."
)


@dataclass(frozen=True, eq=False)
class Trial:
    """What one layer did at some tokens of one step."""

    plan: Plan
    step: Step
    layer: str
    # The indices of the observed samples in the batch, and of the observed tokens.
    rows: np.ndarray
    tokens: np.ndarray
    observation: Observation

    def feeds(self, feeds: Arrays) -> Arrays:
        """Return the step's inputs, with the layer's own q and k at the observed tokens."""
        changed = dict(feeds)
        for name in feeds.keys() & {"q", "k"}:
            array = feeds[name].copy()
            heads = array.shape[1]
            array[self._observed_index(array)] = self.observation.before[name][:, :heads]
            changed[name] = array
        return changed

    def margin(self, feeds: Arrays, outputs: Arrays, arithmetic: Arithmetic) -> Margin:
        """Compare the graph's q and k at the observed tokens with the layer's."""
        rope = self.plan.rope
        angles = angles_of(rope, self._coordinates(), self.step.length)
        # Upstream forms its angles in fp32, so it is the less exact side at far positions.
        relative_error = arithmetic.rotation_error(rope, angles) + Arithmetic().rotation_error(rope, angles)

        worst = Margin(UPSTREAM)
        for name in "qk":
            before = self.observation.before[name]
            after = self.observation.after[name]
            if self.plan.kind == "tables":
                fed = before
                actual = rotate(rope.layout, before, self._table_phasors(outputs))
                relative_error = np.maximum(relative_error, 2 * arithmetic.table_error(rope, angles))
            else:
                index = self._observed_index(feeds[name])
                fed = feeds[name][index].astype(np.float64)
                actual = outputs[f"{name}_rot"][index]

            heads = slice(fed.shape[1])
            # Feeding rounded the layer's values to the graph's dtype.
            input_rounding = fed - before[:, heads]
            expected = after[:, heads] + rotate(rope.layout, input_rounding, phasors_of(rope, angles))
            error = np.abs(actual.astype(np.float64) - expected)
            budget = per_channel(rope, fed, relative_error, arithmetic.input_error, arithmetic.floor)
            margin = worst_element(UPSTREAM, f"{name}_rot", error, budget, shares(error, budget), self.tokens)
            worst = worst.worse(margin)
        return worst

    def hint(self) -> str:
        """Return sentences that name the layer, and any other RoPE that would match it."""
        before = self.observation.before["q"]
        after = self.observation.after["q"]
        matching = what_would_match(self.plan.rope, self._coordinates(), self.step.length, before, after)
        return f" The layer is {self.layer}.{matching}"

    def _observed_index(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the index that picks the observed samples, heads and tokens from q or k."""
        return np.ix_(self.rows, np.arange(min(x.shape[1], OBSERVED_HEADS)), self.tokens)

    def _coordinates(self) -> Floats:
        positions = coordinates(self.plan.rope, self.step)
        if positions.shape[1] > 1:
            positions = positions[:, self.rows]
        return positions[..., self.tokens]

    def _table_phasors(self, outputs: Arrays) -> np.ndarray:
        """Return cos + i sin of each pair at the observed tokens, from a graph of tables."""
        layout = self.plan.rope.layout
        tables = outputs["cos"].astype(np.float64) + 1j * outputs["sin"].astype(np.float64)
        return np.array(tables, ndmin=3)[np.ix_(self.rows, self.tokens, layout.write[0])]


def trials(plan: Plan, step: Step, upstream: Upstream) -> Iterator[Trial]:
    """Run transformers at a sample of the step's tokens, and yield a trial for each observed layer."""
    oracle = oracle_of(upstream)
    positions = step.positions
    if positions is None:
        assert step.size.grid is not None
        prefix_padding = ((0, 0), (0, 0), (step.size.prefix, 0))
        positions = np.pad(grid_indices(step.size.grid), prefix_padding, constant_values=-1)
    reached = np.flatnonzero(oracle.driver.reaches(positions))
    if not reached.size:
        return

    # The row and the token with the largest position come along, since they decide the frequencies.
    reached_positions = positions[..., reached]
    _, farthest_row, farthest_token = np.unravel_index(reached_positions.argmax(), reached_positions.shape)
    rows = np.unique([0, farthest_row])
    evenly_spaced = np.linspace(0, reached.size - 1, SAMPLED_TOKENS).astype(int)
    tokens = reached[np.unique([farthest_token, *evenly_spaced])]

    sampled = np.ascontiguousarray(positions[:, rows][..., tokens])
    for layer, observation in oracle.observe(sampled, step.size.grid, upstream.layers).items():
        yield Trial(plan, step, layer, rows, tokens, observation)


class UpstreamReference(Reference):
    """Runs the graph once for each way in which the model's layers behave."""

    name = UPSTREAM

    def __init__(self, plan: Plan, upstream: Upstream, fp16_device: bool) -> None:
        self._plan = plan
        self._upstream = upstream
        self._fp16_device = fp16_device
        self._trials: dict[Step, Trial] = {}

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        # Further draws read other table rows, and tell nothing new about the layout.
        first = scenario.steps[0]
        # Steps are compared by identity, so each copy is a key of its own.
        self._trials = {replace(first): trial for trial in trials(self._plan, first, self._upstream)}
        return list(self._trials)

    def inputs(self, step: Step, feeds: Arrays) -> Arrays:
        return self._trials[step].feeds(feeds)

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        arithmetic = Arithmetic.of(self._plan, step.length, self._fp16_device)
        return [self._trials[step].margin(feeds, outputs, arithmetic)]

    def mismatch(self, scenario: Scenario, step: Step, margin: Margin) -> Finding:
        message = f"At {scenario.label}, {margin}.{self._trials[step].hint()}"
        return finding(codes.MISMATCH, message, remedy=OTHER_LAYOUT)
