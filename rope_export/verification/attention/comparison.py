"""Runs a file's layer and its reference through one scenario on the same probes, each with its own cache.

The probes are random numbers that stand in for the results of the layer's projections, so no large weight is
needed. For each step, both sides run on them, and each query's error is held against a budget that follows
from rounding. docs/attention.md describes the method.
"""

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
ALL_QUERIES_UP_TO = 2**20
SAMPLED_QUERIES = 48
# Those include this many on each side of a boundary.
QUERIES_BESIDE_BOUNDARY = 3
# A made-up past is mixed from the keys of this many real tokens.
MIXED_TOKENS = 8
# The size of the values is read from this many of the latest tokens, since a past may be very long.
LATEST_TOKENS = 8


@dataclass(frozen=True)
class ProbeStyle:
    """How the probes are drawn."""

    # The factor on q, k and v, and on the weights of the norms of q and k.
    gain: float = 1.0
    # With q at zero every key has the same score, so the result shows the mask alone.
    only_mask: bool = False
    # With one v for all tokens, the result shows neither the scores nor the mask.
    same_values: bool = False
    # Whether every query is compared, even in a step that is long enough for a sample of them.
    all_queries: bool = False


@dataclass(frozen=True, eq=False)
class Mismatch:
    """The first step in which the file's layer differs from the reference, with what a diagnosis needs."""

    scenario: Scenario
    style: ProbeStyle
    # This step has as many tokens as reach attention.
    step: Step
    probes: Probes
    reference_cache: State
    actual: np.ndarray
    answer: Answer
    # The sample of the batch and the token, at the lowest index that is wrong.
    sample: int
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
    # The token indices at which a window, a chunk or a scaling begins. Queries near them are always compared.
    boundaries: Sequence[int] = ()
    # The file's own settings, where they were found to differ. The reference takes them over.
    settings: Mapping[str, Any] = field(default_factory=dict)
    steps_compared: list[Step] = field(default_factory=list)
    # The worst margin of the latest scenario.
    margin: Margin | None = None
    # The largest share of the budget so far, in each octave of positions.
    shares: dict[int, float] = field(default_factory=dict)

    def trial(self) -> "Comparison":
        """Return a copy for runs that do not count towards the proof."""
        return replace(self, steps_compared=[], shares={})

    def play(self, scenario: Scenario, style: ProbeStyle) -> Mismatch | None:
        """Run the scenario on both sides, and return the first mismatch, if there is one."""
        file_cache = Arrays()
        reference_cache = State()
        self.margin = None
        for step in scenario.steps:
            if step.skipped:
                file_cache, reference_cache = self._made_up_caches(
                    step, scenario, style, file_cache, reference_cache
                )
                continue

            # The file is fed `step`, such as an image. Its attention sees `attended`, such as the patches.
            attended = self.file.attended(step)
            probes = self._probes(attended, scenario, style)
            actual, next_file_cache = self.file.run(step, probes, file_cache)
            answer, next_reference_cache = self.reference.answer(
                attended, self.file.inputs, probes, reference_cache, actual
            )
            mismatch = self._mismatch(scenario, style, attended, probes, reference_cache, actual, answer)

            may_hide_a_key = self._may_hide_a_key(attended, answer)
            if self.reference.is_model and not style.only_mask and (mismatch or may_hide_a_key):
                mismatch = (
                    self._mask_mismatch(scenario, style, step, probes, file_cache, reference_cache)
                    or mismatch
                )
            if mismatch:
                return replace(mismatch, without_scores=True) if style.only_mask else mismatch

            self.steps_compared.append(attended)
            file_cache = next_file_cache
            reference_cache = next_reference_cache
        return None

    def _may_hide_a_key(self, step: Step, answer: Answer) -> bool:
        """Tell whether one key too many or too few could stay within the budget."""
        is_loose = self._relative_budget(step, answer) * math.sqrt(step.total) > SHOWS_ONE_KEY
        # After a long past there are few queries, and each may happen to give that key little weight.
        return is_loose or step.past > LONG_PAST

    def _mask_mismatch(
        self,
        scenario: Scenario,
        style: ProbeStyle,
        step: Step,
        probes: Probes,
        file_cache: Arrays,
        reference_cache: State,
    ) -> Mismatch | None:
        """Run the step again with q at zero."""
        attended = self.file.attended(step)
        probes = self._with_q_at_zero(probes)
        actual, _ = self.file.run(step, probes, file_cache)
        # A norm with no epsilon makes NaN of a q of zeros, which no real input is.
        if not np.isfinite(actual).all():
            return None
        answer, _ = self.reference.answer(attended, self.file.inputs, probes, reference_cache, actual)
        mismatch = self._mismatch(scenario, style, attended, probes, reference_cache, actual, answer)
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
        answer, _ = self.reference.answer(
            step, self.file.inputs, probes, mismatch.reference_cache, mismatch.actual
        )
        return self._errors(step, probes, mismatch.actual, answer)

    def _probes(self, step: Step, scenario: Scenario, style: ProbeStyle) -> Probes:
        """Draw the results of the projections and the small weights for one step."""
        shape = self.reference.shape
        size = step.size
        columns = step.random().standard_normal((size.batch, size.tokens, shape.width), np.float32)
        # Scores with a spread near 1 let every key count. They are products, so q and k each take a root.
        score_spread = max(shape.scale * math.sqrt(shape.head_dim), 1.0)
        gain = style.gain / math.sqrt(score_spread)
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

        rows = None if style.all_queries else self._compared_queries(step)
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

    def _compared_queries(self, step: Step) -> np.ndarray | None:
        """Return the indices of the queries to compare, or None for all of them."""
        tokens = step.size.tokens
        if step.size.batch * self.reference.shape.heads * tokens * step.total <= ALL_QUERIES_UP_TO:
            return None
        boundaries = [*self.boundaries, step.past, step.total - 1]
        offsets = np.arange(-QUERIES_BESIDE_BOUNDARY, QUERIES_BESIDE_BOUNDARY + 1)
        near = np.add.outer(boundaries, offsets).ravel() - step.past
        spread = np.linspace(0, tokens - 1, SAMPLED_QUERIES).astype(int)
        return np.union1d(near[(near >= 0) & (near < tokens)], spread)

    def _relative_budget(self, step: Step, answer: Answer) -> float:
        """Return the error that rounding may cause, as a share of the result's length.

        An error in a score moves the result by about that share of its length. A score's error is its size
        times a roundoff: that of the file's tables, plus that of the model's own fp32 angles, which grows
        with the position.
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

        # Values may cancel, which leaves a result of no length, and yet their own rounding.
        floor = TAIL * FP32.roundoff * np.abs(answer.values[:, :, -LATEST_TOKENS:]).max()
        return errors, self._relative_budget(step, answer) * lengths + floor

    def _mismatch(
        self,
        scenario: Scenario,
        style: ProbeStyle,
        step: Step,
        probes: Probes,
        reference_cache: State,
        actual: np.ndarray,
        answer: Answer,
    ) -> Mismatch | None:
        """Record the step's margin, and return a mismatch if any query is over its budget."""
        errors, budgets = self._errors(step, probes, actual, answer)
        used = shares(errors, budgets)
        self._record_shares(step, used, probes)
        is_wrong = bool((used > 1).any())
        # The margin is that of the first token that is wrong, or else of the one that comes closest.
        by_token = used.T
        flat_index = (by_token > 1).argmax() if is_wrong else by_token.argmax()
        token, sample = np.unravel_index(flat_index, by_token.shape)
        against = "the model's layer" if self.reference.is_model else "the rotation alone"
        margin = Margin(
            against,
            error=float(errors[sample, token]),
            budget=float(budgets[sample, token]),
            share=float(used[sample, token]),
            where=f"token {step.past + token:,}",
        )
        self.margin = self.margin.worse(margin) if self.margin else margin
        if not is_wrong:
            return None
        return Mismatch(
            scenario, style, step, probes, reference_cache, actual, answer, int(sample), int(token), margin
        )

    def _record_shares(self, step: Step, used: np.ndarray, probes: Probes) -> None:
        if step.size.grid:
            return
        rows = slice(None) if probes.rows is None else probes.rows
        # The exponent of a whole number is its octave.
        _, octaves = np.frexp(step.positions_on(1)[0][:, rows].clip(0))
        used, octaves = np.broadcast_arrays(used[:, rows], octaves)
        for octave in np.unique(octaves).tolist():
            self.shares[octave] = max(self.shares.get(octave, 0), float(used[octaves == octave].max()))

    def _made_up_caches(
        self, step: Step, scenario: Scenario, style: ProbeStyle, file_cache: Arrays, reference_cache: State
    ) -> tuple[Arrays, State]:
        """Fill both caches without running, with the same random mixtures of their real entries.

        That needs no knowledge of the order or the scale in which either side keeps its channels.
        """
        starts_empty = not reference_cache
        if starts_empty:
            file_cache, reference_cache = self._seed_caches(scenario, style)

        axes = self.file.token_axes
        lengths = [file_cache[name].shape[axis] for name, axis in axes.items()]
        lengths += [array.shape[-2] for pair in reference_cache.values() for array in pair]
        count = min([MIXED_TOKENS, *lengths])
        if not axes or not reference_cache or not count:
            raise NotRunError("the token axis of its KV cache was not found")
        mixture = step.random().standard_normal((count, step.size.tokens), np.float32)
        mixture /= np.float32(count**0.5)

        def extended(entries: np.ndarray, axis: int) -> np.ndarray:
            last_entries = along(entries, axis, slice(-count, None))
            mixed = np.moveaxis(last_entries, axis, -1) @ mixture
            mixed = np.moveaxis(mixed, -1, axis).astype(entries.dtype)
            # Seeds only supply the entries to mix, and are no part of the past.
            return mixed if starts_empty else np.concatenate([entries, mixed], axis)

        # A counter in the cache is left out, and the feeder then gives it the length of the past.
        next_file_cache = {name: extended(file_cache[name], axis) for name, axis in axes.items()}
        next_reference_cache = {
            name: tuple(extended(array, -2) for array in pair) for name, pair in reference_cache.items()
        }
        return next_file_cache, next_reference_cache

    def _seed_caches(self, scenario: Scenario, style: ProbeStyle) -> tuple[Arrays, State]:
        """Return real entries for a file whose cache can never be empty. Nothing is compared here."""
        first_real_step = next(step for step in scenario.steps if not step.skipped)
        axes = self.file.token_axes
        file_caches = []
        reference_caches = []
        for seed in range(1, MIXED_TOKENS + 1):
            step = replace(first_real_step, seed=seed)
            # The seeds are drawn as the first real step would be, with a skipped past before it.
            skipping_scenario = replace(scenario, steps=(replace(step, skipped=True),))
            probes = self._probes(step, skipping_scenario, style)
            actual, file_cache = self.file.run(step, probes, {})
            file_caches.append(
                {name: along(file_cache[name], axis, slice(-1, None)) for name, axis in axes.items()}
            )

            # The token keeps its position, on as many axes as any RoPE has, though its past is gone.
            without_past = replace(step, positions=step.positions_on(3), past=0, mask=None)
            _, reference_cache = self.reference.answer(without_past, self.file.inputs, probes, {}, actual)
            reference_caches.append(reference_cache)

        joined_file_cache = {
            name: np.concatenate([file_cache[name] for past in file_caches], axis)
            for name, axis in axes.items()
        }
        return joined_file_cache, _last_tokens_joined(reference_caches)


def _last_tokens_joined(reference_caches: Sequence[State]) -> State:
    """Return a cache that holds the last token of each of these."""
    joined = State()
    for name, pair in reference_caches[0].items():
        arrays = []
        for index in range(len(pair)):
            last_tokens = [reference_cache[name][index][..., -1:, :] for reference_cache in reference_caches]
            arrays.append(np.concatenate(last_tokens, -2))
        joined[name] = tuple(arrays)
    return joined
