"""The tiny decoder of nets.py: its settings, its spec file, its weights, and its outputs in float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tomli_w

HEADS = 2
VOCABULARY = 11
LONG_FACTOR = 3.0


@dataclass(frozen=True)
class Net:
    head_dim: int = 16
    pairs: int = 8
    adjacent: bool = False
    theta: float = 1e4
    factor: float = 1.0
    threshold: int | None = None
    amplitude: float = 1.0
    context: int = 512
    layers: int = 2
    spelling: str = "halves"
    tables: str = "computed"
    positions: str = "ids"
    chooser: str = "Where"
    # Only a fault sets these.
    rotates: str = "qk"
    direction: int = 1
    rounded: bool = False
    narrow: bool = False
    wrap: int | None = None
    clamp: int | None = None
    offset: bool = True
    shift: int = 0
    rows: int | None = None

    def frequencies(self, long=False):
        ladder = (
            self.theta ** (-np.arange(self.pairs) / self.pairs) / self.factor / (LONG_FACTOR if long else 1)
        )
        return self.direction * (
            ladder.astype(ml_dtypes.bfloat16).astype(np.float64) if self.rounded else ladder
        )

    @property
    def channels(self):
        first = np.arange(self.pairs)
        return (2 * first, 2 * first + 1) if self.adjacent else (first, first + self.pairs)


def spec_file(net, path):
    parameters = {"rope_theta": net.theta, "partial_rotary_factor": (2 * net.pairs + 0.5) / net.head_dim}
    parameters["partial_rotary_factor"] = min(parameters["partial_rotary_factor"], 1)
    if net.threshold:
        factors = {
            "short_factor": [net.factor] * net.pairs,
            "long_factor": [net.factor * LONG_FACTOR] * net.pairs,
        }
        parameters |= {"rope_type": "longrope", "attention_factor": net.amplitude, **factors}
        parameters["original_max_position_embeddings"] = net.threshold
    elif net.factor != 1:
        parameters |= {"rope_type": "linear", "factor": net.factor}
    spec = {"kind": "transformers", "model_type": "glm" if net.adjacent else "phi", "head_dim": net.head_dim}
    path.write_text(
        tomli_w.dumps(spec | {"max_position_embeddings": net.context, "rope_parameters": parameters})
    )
    return path


def weights(net):
    random = np.random.default_rng(0)
    width = HEADS * net.head_dim
    matrices = random.standard_normal((net.layers, 3, width, width)) / np.sqrt(width)
    return random.standard_normal((VOCABULARY, width)).astype(np.float32), matrices.astype(np.float32)


def in_float64(net, ids):
    """One prompt."""
    (embedding, matrices) = weights(net)
    (a, b) = net.channels
    tokens = len(ids)
    frequencies = net.frequencies(long=bool(net.threshold) and tokens > net.threshold)
    phasors = net.amplitude * np.exp(1j * np.outer(np.arange(tokens), frequencies))
    x = embedding[ids].astype(np.float64)
    for layer in matrices:
        q, k, v = ((x @ each).reshape(tokens, HEADS, -1).swapaxes(0, 1) for each in layer)
        for each in (q, k):
            turned = (each[..., a] + 1j * each[..., b]) * phasors
            each[..., a] = turned.real
            each[..., b] = turned.imag
        scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(net.head_dim)) * np.tri(tokens)
        x = x + (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(tokens, -1)
    return x
