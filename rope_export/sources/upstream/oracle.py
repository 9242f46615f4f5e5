"""The oracle: one part of a transformers model, ready to be asked how its layers rotate at given positions.

A survey is a first run on three tokens, which lists the attention layers and shows which of them rotate.
"""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from rope_export.core.sizes import Grid
from rope_export.sources.config_spec import layer_types_of
from rope_export.sources.families import Family
from rope_export.sources.upstream.capture import Observation, observe
from rope_export.sources.upstream.drivers import DRIVERS, layer_index
from rope_export.sources.upstream.quiet import quiet_transformers
from rope_export.sources.variant import Upstream

SURVEY_GRID = (4, 5)


def survey_positions(family: Family) -> np.ndarray:
    """Return three positions that differ on every axis, as `[axes, batch, tokens]`."""
    return np.array([[[1, 2, 3]], [[3, 1, 2]], [[2, 3, 1]]])[: family.axis_count]


@dataclass(frozen=True)
class Layer:
    """One attention layer, as a survey saw it."""

    name: str
    index: int | None
    layer_type: str | None
    observation: Observation


class Oracle:
    """Observes a model that is built without weights. Its methods raise whatever the model's code does."""

    def __init__(self, config: Any, family: Family) -> None:
        self._config = copy.deepcopy(config)
        self._family = family
        with quiet_transformers():
            self.driver = DRIVERS[family.driver](self._config)

    def observe(
        self, positions: np.ndarray, grid: Grid | None, layers: Collection[str] = ()
    ) -> dict[str, Observation]:
        """Return q and k before and after RoPE, by the name of each attention module.

        Args:
            positions: `[axes, batch, tokens]`.
            grid: The rows and columns of the image, for a model that reads its positions off one.
            layers: The names of the modules to observe. With none, all are observed.
        """
        with quiet_transformers():
            observations = observe(self.driver.skeleton, lambda: self.driver.run(positions, grid), layers)
        return {name: self._rope_channels(observation) for name, observation in observations.items()}

    def survey(self) -> list[Layer]:
        """Return every attention layer, in the order of their calls."""
        observations = self.observe(survey_positions(self._family), SURVEY_GRID)
        return [self._layer(name, observation) for name, observation in observations.items()]

    def _layer(self, name: str, observation: Observation) -> Layer:
        index = layer_index(name)
        layer_types = layer_types_of(self._config)
        layer_type = layer_types[index] if index is not None and index < len(layer_types) else None
        return Layer(name, index, layer_type, observation)

    def _rope_channels(self, observation: Observation) -> Observation:
        """Keep only the channels that the graph sees. Latent attention appends its rotated ones to others."""
        if not self._family.latent:
            return observation

        width = self._config.qk_rope_head_dim
        before = observation.before
        after = observation.after
        for name in "qk":
            if not np.array_equal(before[name][..., :-width], after[name][..., :-width]):
                raise ValueError("it rotates channels outside qk_rope_head_dim")
        return replace(
            observation,
            before={name: x[..., -width:] for name, x in before.items()},
            after={name: x[..., -width:] for name, x in after.items()},
        )


@lru_cache(maxsize=2)
def oracle_of(upstream: Upstream) -> Oracle:
    return Oracle(upstream.config, upstream.family)
