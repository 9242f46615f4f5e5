"""What a file's layer is held to: transformers' own layer, or with a spec the rotation alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from rope_export.core.errors import NotRunError
from rope_export.core.float64 import rotate
from rope_export.core.layer_probes import (
    Answer,
    K,
    LayerShape,
    ModelProjection,
    Probes,
    Q,
    SmallWeight,
    State,
    V,
)
from rope_export.core.rope import Rope
from rope_export.core.scenarios import Scenario, Step
from rope_export.verification.attention.fitting import best_factor
from rope_export.verification.attention.inputs import LayerInputs

if TYPE_CHECKING:
    from rope_export.sources.upstream.attention import ModelLayer

# The exponential of a larger score could overflow float64 in a sum.
LARGEST_SCORE = 600
# The rotation's reference keeps its keys and values under this name in its state.
STATE_NAME = ""


class LayerReference(Protocol):
    """Its methods raise NotRunError where it has no answer."""

    # True for the model's own layer, which knows the scale and the mask. False for the rotation alone.
    is_model: bool

    @property
    def rope(self) -> Rope | None: ...

    @property
    def shape(self) -> LayerShape: ...

    def columns(self, noise: np.ndarray, step: Step, scenario: Scenario) -> np.ndarray:
        """Make the step's probes from `noise`, which is `[batch, tokens, width]`."""

    def answer(
        self, step: Step, inputs: LayerInputs, probes: Probes, state: State, actual: np.ndarray
    ) -> tuple[Answer, State]:
        """Return the expected result and the next state.

        `actual` is the file's result. A reference that does not know the scale and the mask reads them there.
        """


@dataclass
class ModelReference:
    """Runs transformers' own attention module on the probes."""

    layer: "ModelLayer"
    rope: Rope | None
    axis_count: int
    is_model: bool = True

    @property
    def shape(self) -> LayerShape:
        return self.layer.shape

    def columns(self, noise: np.ndarray, step: Step, scenario: Scenario) -> np.ndarray:
        if any(earlier.skipped and earlier.past < step.past for earlier in scenario.steps):
            # Larger values keep the new tokens from being lost among a long past.
            noise[..., np.setdiff1d(self.shape.columns(V), self.shape.columns(K))] *= np.sqrt(step.past / 8)
        return noise

    def answer(
        self, step: Step, inputs: LayerInputs, probes: Probes, state: State, actual: np.ndarray
    ) -> tuple[Answer, State]:
        positions = inputs.positions(step, self.axis_count)
        return self.layer.run(step, positions, probes, state, inputs.segments(step, self.layer.name))


@dataclass
class RotationReference:
    """Checks only that q and k reach the scores rotated, since a spec says nothing of the scale or the mask.

    Some keys are marked with a one-hot v, so that the layer's result is their attention weights.
    Those must be a softmax of the rotated products, over whichever keys the file lets a query see.
    """

    rope: Rope
    shape: LayerShape
    softcap: float | None
    # With sinks, the weights of all the keys add up to less than 1.
    has_sinks: bool
    is_model: bool = False
    # The file's own, once a step has shown it.
    scale: float | None = field(default=None, init=False)

    def columns(self, noise: np.ndarray, step: Step, scenario: Scenario) -> np.ndarray:
        width = self.shape.head_dim
        for role in (Q, K):
            # Any norm leaves such a head as it is.
            heads = self._heads(noise, role)
            heads = (heads - heads.mean(-1, keepdims=True)) / heads.std(-1, keepdims=True)
            noise[..., self.shape.columns(role)] = heads.swapaxes(1, 2).reshape(*noise.shape[:2], -1)

        # Each channel of v marks one key, or none at -1.
        marked = _marked_keys(scenario, step, width)
        key_of_channel = np.pad(marked, (0, width - len(marked)), constant_values=-1)
        marks = np.arange(step.past, step.total)[:, None] == key_of_channel
        noise[..., self.shape.columns(V)] = np.tile(marks, len(self.shape.columns(V)) // width)
        return noise

    def answer(
        self, step: Step, inputs: LayerInputs, probes: Probes, state: State, actual: np.ndarray
    ) -> tuple[Answer, State]:
        phasors = inputs.phasors(step)
        width = self.shape.head_dim
        q = rotate(self.rope.layout, self._heads(probes.columns, Q), phasors)
        k = rotate(self.rope.layout, self._heads(probes.columns, K), phasors)
        v = self._heads(probes.columns, V)
        if STATE_NAME in state:
            past_k, past_v = state[STATE_NAME]
            k = np.concatenate([past_k, k], -2)
            v = np.concatenate([past_v, v], -2)
        if actual.shape[-1] != q.shape[1] * width:
            raise NotRunError("its result is not as wide as q")

        # The products and the file's weights are `[batch, heads, queries, marked keys]`.
        marked_keys = (v.swapaxes(2, 3) @ k).repeat(q.shape[1] // k.shape[1], axis=1)
        products = q @ marked_keys.swapaxes(2, 3)
        weights = np.nan_to_num(actual.reshape(*actual.shape[:2], -1, width).swapaxes(1, 2))
        seen = (weights > 0) & v.any(axis=(0, 1, 2))
        if self.scale is None:
            # In a long step, the file computes only the queries that are compared.
            rows = slice(None) if probes.rows is None else probes.rows
            is_counted = seen & step.real_tokens[:, None, step.past :, None]
            self.scale = self._fitted_scale(*(array[:, :, rows] for array in (products, weights, is_counted)))
        scale = self.scale or 1.0

        expected = np.where(seen, np.exp(self._scores(products, scale).clip(max=LARGEST_SCORE)), 0)
        # Only if every key is marked must the weights add up to 1. Otherwise the file's own sum is taken.
        adds_up_to_one = v[0, 0].sum() == step.total and not self.has_sinks
        totals = 1.0 if adds_up_to_one else (weights * seen).sum(-1, keepdims=True)
        expected *= totals / expected.sum(-1, keepdims=True).clip(min=1e-300)
        if adds_up_to_one:
            # A result of zeros is no softmax.
            expected[~seen.any(-1), 0] += 1

        spread = scale * np.sqrt(width) * self.rope.amplitude**2
        return Answer(expected.swapaxes(1, 2).reshape(actual.shape), spread, v), {STATE_NAME: (k, v)}

    def _fitted_scale(self, products: np.ndarray, weights: np.ndarray, seen: np.ndarray) -> float | None:
        """Return the scale that explains the weights best, or None if no query sees two marked keys."""
        if not (seen.sum(-1) > 1).any():
            return None
        return best_factor(lambda scale: _log_error(self._scores(products, scale), weights, seen))

    def _scores(self, products: np.ndarray, scale: float) -> np.ndarray:
        return self.softcap * np.tanh(scale * products / self.softcap) if self.softcap else scale * products

    def _heads(self, columns: np.ndarray, role: str) -> np.ndarray:
        """Return the columns of one role as `[batch, heads, tokens, head_dim]`."""
        selected = columns[..., self.shape.columns(role)]
        return selected.reshape(*selected.shape[:2], -1, self.shape.head_dim).swapaxes(1, 2)


def _marked_keys(scenario: Scenario, step: Step, count: int) -> np.ndarray:
    """Return the indices of up to `count` tokens: the last ones, and others that are spread before them."""
    start = max((skipped_step.total for skipped_step in scenario.steps if skipped_step.skipped), default=0)
    end = max(scenario.steps[-1].total, step.total)
    if end - start <= count:
        return np.arange(start, end)
    last_count = count // 2
    spread = np.linspace(start, end - last_count - 1, count - last_count).round().astype(int)
    return np.concatenate([spread, np.arange(end - last_count, end)])


def _log_error(scores: np.ndarray, weights: np.ndarray, seen: np.ndarray) -> float:
    """Return how far the weights are from a softmax of the scores, as a sum of squares.

    The logarithms of a softmax are its scores, less one number for each query.
    """
    offsets = np.where(seen, np.log(np.where(seen, weights, 1)) - scores, 0)
    means = offsets.sum(-1, keepdims=True) / seen.sum(-1, keepdims=True).clip(min=1)
    return float(np.square((offsets - means) * seen).sum())


def plain_shapes(
    q_width: int, kv_width: int, head_dim: int, weights: Sequence[SmallWeight]
) -> tuple[LayerShape, LayerShape]:
    """Return a layer with three projections, and one whose single projection is ordered by key heads."""
    if not kv_width or q_width % kv_width or kv_width % head_dim:
        raise NotRunError(f"its q of {q_width} and k of {kv_width} channels are not heads of {head_dim}")

    ends = np.cumsum([0, q_width, kv_width, kv_width]).tolist()
    spans = {role: slice(start, end) for role, start, end in zip((Q, K, V), ends, ends[1:], strict=False)}
    all_columns = np.arange(ends[-1])
    projections = tuple(
        ModelProjection(role, span, {role: all_columns[span]}) for role, span in spans.items()
    )
    separate = LayerShape(projections, tuple(weights), q_width // head_dim, head_dim)

    # Each group has the heads of q that share a key head, then that head of k, and then that of v.
    groups = all_columns.reshape(kv_width // head_dim, -1, head_dim)
    columns = {Q: groups[:, :-2].ravel(), K: groups[:, -2].ravel(), V: groups[:, -1].ravel()}
    packed = replace(separate, projections=(ModelProjection("qkv", slice(0, ends[-1]), columns),))
    return separate, packed
