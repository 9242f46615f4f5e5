"""One part of a model, ready to be asked what its layers do at given positions."""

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
    """Return three positions that differ on every axis."""
    return np.array([[[1, 2, 3]], [[3, 1, 2]], [[2, 3, 1]]])[: family.axis_count]


@dataclass(frozen=True)
class Layer:
    name: str
    index: int | None
    layer_type: str | None
    observation: Observation


class Oracle:
    def __init__(self, config: Any, family: Family) -> None:
        self._config = copy.deepcopy(config)
        self._family = family
        with quiet_transformers():
            self.driver = DRIVERS[family.driver](self._config)

    def observe(
        self, positions: np.ndarray, grid: Grid | None, layers: Collection[str] = ()
    ) -> dict[str, Observation]:
        with quiet_transformers():
            seen = observe(self.driver.skeleton, lambda: self.driver.run(positions, grid), layers)
        return {name: self._rope_channels(observation) for name, observation in seen.items()}

    def survey(self) -> list[Layer]:
        positions = survey_positions(self._family)
        return [self._layer(name, seen) for name, seen in self.observe(positions, SURVEY_GRID).items()]

    def _layer(self, name: str, observation: Observation) -> Layer:
        index = layer_index(name)
        layer_types = layer_types_of(self._config)
        layer_type = layer_types[index] if index is not None and index < len(layer_types) else None
        return Layer(name, index, layer_type, observation)

    def _rope_channels(self, observation: Observation) -> Observation:
        """Latent attention appends its rotated channels to others, which the graph never sees."""
        if not self._family.latent:
            return observation
        width = self._config.qk_rope_head_dim
        before = observation.before
        after = observation.after
        if any(not np.array_equal(before[name][..., :-width], after[name][..., :-width]) for name in "qk"):
            raise ValueError("it rotates channels outside qk_rope_head_dim")
        before, after = ({name: x[..., -width:] for name, x in each.items()} for each in (before, after))
        return replace(observation, before=before, after=after)


@lru_cache(maxsize=2)
def oracle_of(upstream: Upstream) -> Oracle:
    return Oracle(upstream.config, upstream.family)
