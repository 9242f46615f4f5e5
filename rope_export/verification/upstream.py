"""Proof against upstream: a model's own q and k go into the graph, and must come out as they did there."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.float64 import angles_of, phasors_of, rotate
from rope_export.core.margins import Margin, shares, worst_element
from rope_export.core.schedules import Floats
from rope_export.graphs.plan import Plan
from rope_export.sources.upstream.capture import Observation
from rope_export.sources.upstream.oracle import oracle_of
from rope_export.sources.variant import Upstream
from rope_export.verification.budget import Arithmetic, per_channel
from rope_export.verification.cases import Case, grid_indices
from rope_export.verification.diagnosis import what_would_match
from rope_export.verification.reference import coordinates

UPSTREAM = "transformers"
SAMPLED_TOKENS = 12


@dataclass(frozen=True, eq=False)
class Trial:
    """What one layer did at some tokens of one case."""

    plan: Plan
    case: Case
    layer: str
    rows: np.ndarray
    tokens: np.ndarray
    observation: Observation

    def feeds(self, feeds: Arrays) -> Arrays:
        """The case's inputs, with the layer's own q and k at those tokens."""
        changed = dict(feeds)
        for name in feeds.keys() & {"q", "k"}:
            changed[name] = feeds[name].copy()
            changed[name][self._place(feeds[name])] = self.observation.before[name][:, : feeds[name].shape[1]]
        return changed

    def margin(self, feeds: Arrays, outputs: Arrays, arithmetic: Arithmetic) -> Margin:
        rope = self.plan.rope
        angles = angles_of(rope, self._coordinates(), self.case.length)
        # Upstream forms its angles in fp32, so it is the less exact side at far positions.
        relative = arithmetic.rotation_error(rope, angles) + Arithmetic().rotation_error(rope, angles)
        worst = Margin(UPSTREAM)
        for name in "qk":
            before, after = self.observation.before[name], self.observation.after[name]
            if self.plan.kind == "tables":
                fed, actual = before, rotate(rope.layout, before, self._table_phasors(outputs))
                relative = np.maximum(relative, 2 * arithmetic.table_error(rope, angles))
            else:
                place = self._place(feeds[name])
                fed, actual = feeds[name][place].astype(np.float64), outputs[f"{name}_rot"][place]
            heads = slice(fed.shape[1])
            # Feeding rounded the layer's values to the graph's dtype.
            expected = after[:, heads] + rotate(rope.layout, fed - before[:, heads], phasors_of(rope, angles))
            error = np.abs(actual.astype(np.float64) - expected)
            budget = per_channel(rope, fed, relative, arithmetic.input_error, arithmetic.floor)
            found = worst_element(UPSTREAM, f"{name}_rot", error, budget, shares(error, budget), self.tokens)
            worst = worst.worse(found)
        return worst

    def hint(self) -> str:
        before, after = self.observation.before["q"], self.observation.after["q"]
        matching = what_would_match(self.plan.rope, self._coordinates(), self.case.length, before, after)
        return f" The layer is {self.layer}.{matching}"

    def _place(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.ix_(self.rows, np.arange(min(x.shape[1], 2)), self.tokens)

    def _coordinates(self) -> Floats:
        places = coordinates(self.plan.rope, self.case)
        return (places[:, self.rows] if places.shape[1] > 1 else places)[..., self.tokens]

    def _table_phasors(self, outputs: Arrays) -> np.ndarray:
        layout = self.plan.rope.layout
        tables = outputs["cos"].astype(np.float64) + 1j * outputs["sin"].astype(np.float64)
        return np.array(tables, ndmin=3)[np.ix_(self.rows, self.tokens, layout.write[0])]


def trials(plan: Plan, case: Case, upstream: Upstream) -> Iterator[Trial]:
    oracle, positions = oracle_of(upstream), case.positions
    if positions is None:
        assert case.size.grid is not None
        positions = np.pad(
            grid_indices(case.size.grid), ((0, 0), (0, 0), (case.size.prefix, 0)), constant_values=-1
        )
    reached = np.flatnonzero(oracle.driver.reaches(positions))
    if not reached.size:
        return
    # The row and the token with the largest position come along, since they decide the frequencies.
    _, row, token = np.unravel_index(positions[..., reached].argmax(), positions[..., reached].shape)
    rows = np.unique([0, row])
    tokens = reached[np.unique([token, *np.linspace(0, reached.size - 1, SAMPLED_TOKENS).astype(int)])]
    sampled = np.ascontiguousarray(positions[:, rows][..., tokens])
    for layer, observation in oracle.observe(sampled, case.size.grid, upstream.layers).items():
        yield Trial(plan, case, layer, rows, tokens, observation)
