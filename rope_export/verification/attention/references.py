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


class LayerReference(Protocol):
    """Its methods raise NotRunError where it has no answer."""

    # Whether it knows the scale and the mask.
    is_model: bool

    @property
    def rope(self) -> Rope | None: ...

    @property
    def shape(self) -> LayerShape: ...

    def columns(self, noise: np.ndarray, step: Step, scenario: Scenario) -> np.ndarray:
        """Make the step's probes from `noise`, which is `[batch, tokens, width]`."""

    def answer(
        self, step: Step, inputs: LayerInputs, probes: Probes, state: State, actual: np.ndarray
    ) -> tuple[Answer, State]: ...


@dataclass
class ModelReference:
    layer: "ModelLayer"
    rope: Rope | None
    axis_count: int
    is_model: bool = True

    @property
    def shape(self) -> LayerShape:
        return self.layer.shape

    def columns(self, noise: np.ndarray, step: Step, scenario: Scenario) -> np.ndarray:
        if any(each.skipped and each.past < step.past for each in scenario.steps):
            # Larger values keep the new tokens from being lost among a long past.
            noise[..., np.setdiff1d(self.shape.columns(V), self.shape.columns(K))] *= np.sqrt(step.past / 8)
        return noise

    def answer(
        self, step: Step, inputs: LayerInputs, probes: Probes, state: State, actual: np.ndarray
    ) -> tuple[Answer, State]:
        return self.layer.run(step, inputs.positions(step, self.axis_count), probes, state)


@dataclass
class RotationReference:
    """Some keys are marked with a one-hot v, so that the layer's result is their attention weights.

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
        marked = _marked_keys(scenario, step, width)
        marks = np.arange(step.past, step.total)[:, None] == np.pad(
            marked, (0, width - len(marked)), constant_values=-1
        )
        noise[..., self.shape.columns(V)] = np.tile(marks, len(self.shape.columns(V)) // width)
        return noise

    def answer(
        self, step: Step, inputs: LayerInputs, probes: Probes, state: State, actual: np.ndarray
    ) -> tuple[Answer, State]:
        phasors = inputs.phasors(step)
        width = self.shape.head_dim
        q, k = (rotate(self.rope.layout, self._heads(probes.columns, role), phasors) for role in (Q, K))
        v = self._heads(probes.columns, V)
        if "" in state:
            k, v = (np.concatenate(pair, -2) for pair in zip(state[""], (k, v), strict=True))
        if actual.shape[-1] != q.shape[1] * width:
            raise NotRunError("its result is not as wide as q")
        marked_keys = (v.swapaxes(2, 3) @ k).repeat(q.shape[1] // k.shape[1], axis=1)
        products = q @ marked_keys.swapaxes(2, 3)
        weights = np.nan_to_num(actual.reshape(*actual.shape[:2], -1, width).swapaxes(1, 2))
        seen = (weights > 0) & v.any(axis=(0, 1, 2))
        real = np.broadcast_to(step.real_tokens[:, None, step.past :, None], seen.shape)
        if self.scale is None and ((seen & real).sum(-1) > 1).any():
            self.scale = best_factor(
                lambda scale: _log_error(self._scores(products, scale), weights, seen & real)
            )
        scale = self.scale or 1.0
        expected = np.where(seen, np.exp(self._scores(products, scale).clip(max=600)), 0)
        is_whole = v[0, 0].sum() == step.total and not self.has_sinks
        totals = 1.0 if is_whole else (weights * seen).sum(-1, keepdims=True)
        expected *= totals / expected.sum(-1, keepdims=True).clip(min=1e-300)
        # A result of zeros is no softmax.
        expected[..., 0] += is_whole & ~seen.any(-1)
        spread = scale * np.sqrt(width) * self.rope.amplitude**2
        return Answer(expected.swapaxes(1, 2).reshape(actual.shape), spread, v), {"": (k, v)}

    def _scores(self, products: np.ndarray, scale: float) -> np.ndarray:
        return self.softcap * np.tanh(scale * products / self.softcap) if self.softcap else scale * products

    def _heads(self, columns: np.ndarray, role: str) -> np.ndarray:
        own = columns[..., self.shape.columns(role)]
        return own.reshape(*own.shape[:2], -1, self.shape.head_dim).swapaxes(1, 2)


def _marked_keys(scenario: Scenario, step: Step, count: int) -> np.ndarray:
    """Return the indices of up to `count` tokens: the last ones, and others that are spread before them."""
    start = max((each.total for each in scenario.steps if each.skipped), default=0)
    end = max(scenario.steps[-1].total, step.total)
    if end - start <= count:
        return np.arange(start, end)
    spread = np.linspace(start, end - count // 2 - 1, count - count // 2).round().astype(int)
    return np.concatenate([spread, np.arange(end - count // 2, end)])


def _log_error(scores: np.ndarray, weights: np.ndarray, seen: np.ndarray) -> float:
    """The logarithms of a softmax are its scores, less one number for each query."""
    rest = np.where(seen, np.log(np.where(seen, weights, 1)) - scores, 0)
    means = rest.sum(-1, keepdims=True) / seen.sum(-1, keepdims=True).clip(min=1)
    return float(np.square((rest - means) * seen).sum())


def plain_shapes(
    q_width: int, kv_width: int, head_dim: int, weights: Sequence[SmallWeight]
) -> list[LayerShape]:
    """Return a layer with three projections, and one whose single projection is ordered by key heads."""
    if not kv_width or q_width % kv_width or kv_width % head_dim:
        raise NotRunError(f"its q of {q_width} and k of {kv_width} channels are not heads of {head_dim}")
    ends = np.cumsum([0, q_width, kv_width, kv_width]).tolist()
    spans = {role: slice(start, end) for role, start, end in zip((Q, K, V), ends, ends[1:], strict=False)}
    everything = np.arange(ends[-1])
    apart = tuple(ModelProjection(role, span, {role: everything[span]}) for role, span in spans.items())
    groups = everything.reshape(kv_width // head_dim, -1, head_dim)
    columns = {Q: groups[:, :-2].ravel(), K: groups[:, -2].ravel(), V: groups[:, -1].ravel()}
    shape = LayerShape(apart, tuple(weights), q_width // head_dim, head_dim)
    return [shape, replace(shape, projections=(ModelProjection("qkv", slice(0, ends[-1]), columns),))]
