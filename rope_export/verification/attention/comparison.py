"""Runs a file's layer and its reference through one scenario on the same probes, each with its own cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rope_export.core.dtypes import FP32, Arrays
from rope_export.core.errors import NotRunError
from rope_export.core.float64 import ANGLE_NOISE
from rope_export.core.layer_probes import Answer, K, LayerShape, Probes, Q, State, V
from rope_export.core.margins import Margin, shares
from rope_export.core.scenarios import Scenario, Step
from rope_export.onnx_files.interface.cache import along
from rope_export.verification.attention.file_layer import FileLayer
from rope_export.verification.attention.references import LayerReference

# The largest of many errors is this many times their typical size.
TAIL = 8
# One key more or less among n moves the result by about 1 / sqrt(n). The budget must be this share of that.
SHOWS_ONE_KEY = 0.1
# After a longer past than this, the mask is always compared on its own too.
LONG_PAST = 256
# With more scores than this in a step, the model computes only some of the queries.
ALL_ROWS_UP_TO = 2**20
SAMPLED_ROWS = 48
# Those include this many on each side of a mark.
ROWS_BESIDE_MARK = 3
# A made-up past is mixed from the keys of this many real tokens.
MIXED_TOKENS = 8


@dataclass(frozen=True)
class Style:
    """How the probes are drawn."""

    # The factor on q, k and v, and on the weights of the norms of q and k.
    gain: float = 1.0
    # With q at zero every key has the same score, so the result shows the mask alone.
    only_mask: bool = False
    # With one v for all tokens, the result shows neither the scores nor the mask.
    same_values: bool = False
    every_row: bool = False


@dataclass(frozen=True, eq=False)
class Mismatch:
    """The first step in which the file's layer differs from the reference, with what a diagnosis needs."""

    scenario: Scenario
    style: Style
    # This step has as many tokens as reach attention.
    step: Step
    probes: Probes
    state: State
    actual: np.ndarray
    answer: Answer
    # The row of the batch and the token, at the lowest index that is wrong.
    row: int
    token: int
    margin: Margin
    # Whether it is wrong with q at zero too.
    without_scores: bool = False


def neutral_weights(shape: LayerShape) -> Arrays:
    """Return small weights that change nothing: ones, or zeros for a bias."""
    return {weight.name: np.full(weight.shape, weight.neutral, np.float32) for weight in shape.weights}


@dataclass
class Comparison:
    """A file's layer, bound to a reference.

    Its methods raise RunError where the file's layer fails, and NotRunError where it cannot be tried.
    """

    file: FileLayer
    reference: LayerReference
    # The stand-ins for the small weights, by the model's names.
    weights: Mapping[str, np.ndarray]
    # The roundoff of the file's tables and constants: for the scores, and for everything after them.
    score_unit: float
    value_unit: float
    # The indices near which queries are always compared.
    marks: Sequence[int] = ()
    # The file's own settings, where they were found to differ. The reference takes them over.
    settings: Mapping[str, Any] = field(default_factory=dict)
    steps_compared: list[Step] = field(default_factory=list)
    # The worst margin of the latest scenario.
    margin: Margin | None = None

    def play(self, scenario: Scenario, style: Style) -> Mismatch | None:
        """Run the scenario on both sides, and return the first mismatch, if there is one."""
        # These are the file's cache and the reference's.
        past = Arrays()
        state = State()
        self.margin = None
        for step in scenario.steps:
            if step.skipped:
                past, state = self._made_up_caches(step, scenario, style, past, state)
                continue

            attended = self.file.attended(step)
            probes = self._probes(attended, scenario, style)
            actual, next_past = self.file.run(step, probes, past)
            answer, next_state = self.reference.answer(attended, self.file.inputs, probes, state, actual)
            mismatch = self._mismatch(scenario, style, attended, probes, state, actual, answer)

            may_hide_a_key = self._may_hide_a_key(attended, answer)
            if self.reference.is_model and not style.only_mask and (mismatch or may_hide_a_key):
                mismatch = self._mask_mismatch(scenario, style, step, probes, past, state) or mismatch
            if mismatch:
                return replace(mismatch, without_scores=True) if style.only_mask else mismatch

            self.steps_compared.append(attended)
            past = next_past
            state = next_state
        return None

    def _may_hide_a_key(self, step: Step, answer: Answer) -> bool:
        """Tell whether one key too many or too few could stay within the budget."""
        is_loose = self._relative_budget(step, answer) * math.sqrt(step.total) > SHOWS_ONE_KEY
        # After a long past there are few queries, and each may happen to give that key little weight.
        return is_loose or step.past > LONG_PAST

    def _mask_mismatch(
        self, scenario: Scenario, style: Style, step: Step, probes: Probes, past: Arrays, state: State
    ) -> Mismatch | None:
        """Run the step again with q at zero."""
        attended = self.file.attended(step)
        probes = self._with_q_at_zero(probes)
        actual, _ = self.file.run(step, probes, past)
        # A norm with no epsilon makes NaN of a q of zeros, which no real input is.
        if not np.isfinite(actual).all():
            return None
        answer, _ = self.reference.answer(attended, self.file.inputs, probes, state, actual)
        mismatch = self._mismatch(scenario, style, attended, probes, state, actual, answer)
        return replace(mismatch, without_scores=True) if mismatch else None

    def squared_error_with(self, mismatch: Mismatch, settings: Mapping[str, Any]) -> float:
        """Return the squared error of the mismatch's step, with these settings in the reference."""
        errors, _ = self._errors_with(mismatch, settings)
        return float(np.square(errors).sum())

    def agrees_with(self, mismatch: Mismatch, settings: Mapping[str, Any]) -> bool:
        """Tell whether the mismatch's step is in budget, with these settings in the reference."""
        errors, budgets = self._errors_with(mismatch, settings)
        return bool((errors <= budgets).all())

    def _errors_with(self, mismatch: Mismatch, settings: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        step = mismatch.step
        probes = replace(mismatch.probes, settings={**self.settings, **settings})
        answer, _ = self.reference.answer(step, self.file.inputs, probes, mismatch.state, mismatch.actual)
        return self._errors(step, probes, mismatch.actual, answer)

    def _probes(self, step: Step, scenario: Scenario, style: Style) -> Probes:
        """Draw the results of the projections and the small weights for one step."""
        shape = self.reference.shape
        size = step.size
        columns = step.random().standard_normal((size.batch, size.tokens, shape.width), np.float32)
        # Scores with a spread near 1 let every key count.
        gain = style.gain / max(shape.scale * math.sqrt(shape.head_dim), 1.0) ** 0.5
        columns[..., np.union1d(shape.columns(Q), shape.columns(K))] *= gain
        columns[..., np.setdiff1d(shape.columns(V), shape.columns(K))] *= style.gain
        columns = self.reference.columns(columns, step, scenario)
        if style.same_values:
            columns[..., shape.columns(V)] = np.random.default_rng(0).standard_normal(len(shape.columns(V)))

        weights = dict(self.weights)
        if self.reference.is_model:
            for weight in shape.weights:
                factor = gain if weight.roles & {Q, K} else 1
                weights[weight.name] = weights[weight.name] * np.float32(factor)

        rows = None if style.every_row else self._compared_rows(step)
        probes = Probes(columns, weights, rows, self.settings)
        return self._with_q_at_zero(probes) if style.only_mask else probes

    def _with_q_at_zero(self, probes: Probes) -> Probes:
        shape = self.reference.shape
        columns = probes.columns.copy()
        columns[..., shape.columns(Q)] = 0
        q_weights = {
            weight.name: 0 * probes.weights[weight.name] for weight in shape.weights if weight.roles == {Q}
        }
        return replace(probes, columns=columns, weights={**probes.weights, **q_weights})

    def _compared_rows(self, step: Step) -> np.ndarray | None:
        """Return the indices of the queries to compare, or None for all of them."""
        tokens = step.size.tokens
        if step.size.batch * self.reference.shape.heads * tokens * step.total <= ALL_ROWS_UP_TO:
            return None
        marks = [*self.marks, step.past, step.total - 1]
        offsets = np.arange(-ROWS_BESIDE_MARK, ROWS_BESIDE_MARK + 1)
        near = np.add.outer(marks, offsets).ravel() - step.past
        spread = np.linspace(0, tokens - 1, SAMPLED_ROWS).astype(int)
        return np.union1d(near[(near >= 0) & (near < tokens)], spread)

    def _relative_budget(self, step: Step, answer: Answer) -> float:
        """Return the error that rounding may cause, as a share of the result's length.

        An error in a score moves the result by about that share of its length.
        """
        unit = self.score_unit
        rope = self.reference.rope
        if rope is not None:
            frequencies = rope.schedule.at(step.length)
            rms_frequency = np.sqrt(np.square(frequencies).sum() / rope.layout.head_dim * 2)
            largest_position = step.length if rope.integer_positions else 1
            unit += ANGLE_NOISE * rms_frequency * largest_position
        return TAIL * (unit * answer.spread + self.value_unit)

    def _errors(
        self, step: Step, probes: Probes, actual: np.ndarray, answer: Answer
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the largest error and the budget of each query, as `[batch, tokens]`."""
        expected = answer.result
        if actual.shape != expected.shape:
            raise NotRunError(
                f"its result has {actual.shape[-1]} channels, and the model's {expected.shape[-1]}"
            )

        rows = slice(None) if probes.rows is None else probes.rows
        errors = np.zeros(actual.shape[:2])
        lengths = np.zeros(actual.shape[:2])
        errors[:, rows] = np.abs(actual[:, rows] - expected[:, rows]).max(axis=-1)
        lengths[:, rows] = np.sqrt(np.square(expected[:, rows]).mean(axis=-1))
        if step.mask is not None:
            errors[~step.mask[:, step.past :]] = 0
        if not np.isfinite(lengths).all():
            raise NotRunError("the model's own layer gives NaN or infinity for random q, k and v")
        # Even a padding token's NaN reaches the real ones, through the next layer's keys.
        errors[~np.isfinite(actual).all(axis=-1)] = np.inf

        floor = TAIL * FP32.roundoff * np.abs(answer.values[:, :, -MIXED_TOKENS:]).max()
        return errors, self._relative_budget(step, answer) * lengths + floor

    def _mismatch(
        self,
        scenario: Scenario,
        style: Style,
        step: Step,
        probes: Probes,
        state: State,
        actual: np.ndarray,
        answer: Answer,
    ) -> Mismatch | None:
        """Record the step's margin, and return a mismatch if any query is over its budget."""
        errors, budgets = self._errors(step, probes, actual, answer)
        used = shares(errors, budgets)
        is_wrong = bool((used > 1).any())
        # The margin is that of the first token that is wrong, or else of the one that comes closest.
        by_token = used.T
        flat_index = (by_token > 1).argmax() if is_wrong else by_token.argmax()
        token, row = np.unravel_index(flat_index, by_token.shape)
        against = "the model's layer" if self.reference.is_model else "the rotation alone"
        margin = Margin(
            against,
            error=float(errors[row, token]),
            budget=float(budgets[row, token]),
            share=float(used[row, token]),
            where=f"token {step.past + token:,}",
        )
        self.margin = self.margin.worse(margin) if self.margin else margin
        if not is_wrong:
            return None
        return Mismatch(scenario, style, step, probes, state, actual, answer, int(row), int(token), margin)

    def _made_up_caches(
        self, step: Step, scenario: Scenario, style: Style, past: Arrays, state: State
    ) -> tuple[Arrays, State]:
        """Fill both caches without running, with the same random mixtures of their real entries.

        That needs no knowledge of the order or the scale in which either side keeps its channels.
        """
        is_seeded = not state
        if is_seeded:
            past, state = self._seed_caches(scenario, style)

        axes = self.file.token_axes
        lengths = [past[name].shape[axis] for name, axis in axes.items()]
        lengths += [array.shape[-2] for pair in state.values() for array in pair]
        count = min([MIXED_TOKENS, *lengths])
        if not axes or not state or not count:
            raise NotRunError("the token axis of its KV cache was not found")
        mixture = step.random().standard_normal((count, step.size.tokens), np.float32)
        mixture /= np.float32(count**0.5)

        def extended(entries: np.ndarray, axis: int) -> np.ndarray:
            last_entries = along(entries, axis, slice(-count, None))
            mixed = np.moveaxis(last_entries, axis, -1) @ mixture
            mixed = np.moveaxis(mixed, -1, axis).astype(entries.dtype)
            return mixed if is_seeded else np.concatenate([entries, mixed], axis)

        # A counter in the cache is left out, and the feeder then gives it the length of the past.
        next_past = {name: extended(past[name], axis) for name, axis in axes.items()}
        next_state = {name: tuple(extended(array, -2) for array in pair) for name, pair in state.items()}
        return next_past, next_state

    def _seed_caches(self, scenario: Scenario, style: Style) -> tuple[Arrays, State]:
        """Return real entries for a file whose cache can never be empty. Nothing is compared here."""
        first_real_step = next(step for step in scenario.steps if not step.skipped)
        axes = self.file.token_axes
        pasts = []
        states = []
        for seed in range(1, MIXED_TOKENS + 1):
            step = replace(first_real_step, seed=seed)
            skipping_scenario = replace(scenario, steps=(replace(step, skipped=True),))
            probes = self._probes(step, skipping_scenario, style)
            actual, past = self.file.run(step, probes, {})
            pasts.append({name: along(past[name], axis, slice(-1, None)) for name, axis in axes.items()})

            without_past = replace(step, positions=step.positions_on(3), past=0, mask=None)
            _, state = self.reference.answer(without_past, self.file.inputs, probes, {}, actual)
            states.append(state)

        joined_past = {
            name: np.concatenate([past[name] for past in pasts], axis) for name, axis in axes.items()
        }
        return joined_past, _last_tokens_joined(states)


def _last_tokens_joined(states: Sequence[State]) -> State:
    """Return a state that holds the last token of each of these."""
    joined = State()
    for name, pair in states[0].items():
        arrays = []
        for index in range(len(pair)):
            last_tokens = [state[name][index][..., -1:, :] for state in states]
            arrays.append(np.concatenate(last_tokens, -2))
        joined[name] = tuple(arrays)
    return joined
