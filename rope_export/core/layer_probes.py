"""What a file's attention layer and the model's both get in the place of weights, and what they answer.

Probes are made-up values for the results of a layer's projections and for its small weights. With them, the
two layers can be compared without the real weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

# What a tensor can serve as. One that serves as none of the first three is a gate, a sink or the like.
Q = "q"
K = "k"
V = "v"
OTHER = "other"
Roles = frozenset[str]
# The keys and values that each module keeps between steps. The tokens are on the last axis but one.
State = dict[str, tuple[np.ndarray, ...]]


@dataclass(frozen=True, eq=False)
class ModelProjection:
    """One of the matrices that make a layer's q, k, v and the like from its input."""

    name: str
    # Its place among the columns of all the layer's projections, side by side.
    span: slice
    # Those of the columns that serve in each role.
    columns: Mapping[str, np.ndarray]
    # False if the layer takes it over from an earlier one.
    is_own: bool = True
    has_bias: bool = True

    @property
    def width(self) -> int:
        return self.span.stop - self.span.start

    @property
    def roles(self) -> Roles:
        """Those of Q, K and V that it serves as, or OTHER if there is none."""
        main_roles = self.columns.keys() - {OTHER}
        return frozenset(main_roles or {OTHER})


@dataclass(frozen=True)
class SmallWeight:
    """A weight between the projections, such as a norm's."""

    name: str
    shape: tuple[int, ...]
    roles: Roles
    # What the model adds to it before use.
    offset: float = 0.0
    # Whether every right file holds it as it is. An exporter may fold any other into a new constant.
    is_known: bool = True

    @property
    def neutral(self) -> float:
        """The value at which it has no effect: 1 for a factor, and 0 for a bias or the like."""
        return 1.0 if self.name.endswith("weight") else 0.0


@dataclass(frozen=True, eq=False)
class LayerShape:
    """What one of the model's attention layers takes, and the settings that name a difference from it."""

    projections: tuple[ModelProjection, ...]
    weights: tuple[SmallWeight, ...]
    heads: int
    head_dim: int
    expansions: tuple[str, ...] = ()
    output_projection: str = ""
    scale: float = 1.0
    softcap: float | None = None
    is_causal: bool = True
    window: int | None = None
    # The lengths past which it behaves in another way.
    boundaries: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return self.projections[-1].span.stop

    def columns(self, role: str) -> np.ndarray:
        """Return the columns that serve in a role, from all the projections."""
        return np.concatenate(
            [projection.columns.get(role, np.empty(0, int)) for projection in self.projections]
        )


@dataclass(frozen=True, eq=False)
class Probes:
    """What both layers get for one run."""

    # `[batch, tokens, width]`: the results of all the model's projections, side by side.
    columns: np.ndarray
    # By the model's names.
    weights: Mapping[str, np.ndarray]
    # The queries that are compared, if not all.
    rows: np.ndarray | None = None
    # Other settings for the model's attention function, to try out a cause.
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Answer:
    """What the model's layer made of the probes."""

    # `[batch, tokens, width]`: the input of the output projection.
    result: np.ndarray
    # The standard deviation of the scores.
    spread: float
    # `[batch, heads, keys, channels]`, and `[batch, tokens, keys]` or None if every key is seen.
    values: np.ndarray
    seen: np.ndarray | None = None

    @classmethod
    def joined(cls, rows: Sequence[Self]) -> Self:
        """Join the answers for single images into that for their batch."""
        result = np.concatenate([row.result for row in rows])
        return cls(result, max(row.spread for row in rows), np.concatenate([row.values for row in rows]))


def expansion_columns(narrow: int, wide: int) -> np.ndarray:
    """Stand in for a matrix inside a layer: each of its `wide` results is one of its `narrow` inputs."""
    return np.random.default_rng([narrow, wide]).integers(narrow, size=wide)
