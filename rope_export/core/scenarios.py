"""What a graph is asked to do: a list of steps, in which one step's present is the next one's past."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rope_export.core.dtypes import Arrays
from rope_export.core.sizes import Grid, Size

Positions = NDArray[np.int64]
# Attention costs the square of a sequence's length, so a longer one would take hours even in a small model.
MOST_CACHED_TOKENS = 2**18


@dataclass(frozen=True, eq=False)
class Step:
    """One run of a graph."""

    size: Size
    # `[axes, batch, tokens]`. None stands for a grid's positions, or those that follow on from the past.
    positions: Positions | None = None
    # The tokens that came before it. At 0 the cache starts empty.
    past: int = 0
    # `[batch, past + tokens]`, false for padding. It is None where there is no padding.
    mask: NDArray[np.bool_] | None = None
    # The graph does not run it, and gets the reference's cache in its place.
    skipped: bool = False
    seed: int = 0
    # The length of each dynamic axis whose role is not known.
    other_axes: int = 1
    # A user's own values, by the file's names.
    given: Arrays = field(default_factory=dict)
    # For a tower that takes all patches as one sequence: the images that the grid's rows are shared among.
    images: int = 1

    @property
    def total(self) -> int:
        return self.past + self.size.tokens

    @property
    def length(self) -> int:
        """What dynamic and longrope call the length: the largest position in the batch, plus one."""
        if self.positions is not None:
            return int(self.positions.max()) + 1
        return max(self.size.grid) if self.size.grid else self.total

    def positions_on(self, axes: int) -> Positions:
        """Return the positions as `[axes, batch, tokens]`, making the usual ones if none were given."""
        if self.positions is not None:
            return self.positions[:axes]
        if self.size.grid and axes == 2 and not self.size.prefix:
            return grid_indices(self.size.grid).repeat(self.size.batch, axis=1)
        return np.tile(np.arange(self.past, self.total), (axes, self.size.batch, 1))

    @property
    def real_tokens(self) -> NDArray[np.bool_]:
        """Which tokens are not padding, as `[batch, past + tokens]`."""
        return np.ones((self.size.batch, self.total), bool) if self.mask is None else self.mask

    def random(self, stream: int = 0) -> np.random.Generator:
        """Return a generator that gives the same numbers whenever the step and `stream` are the same."""
        return np.random.default_rng([self.size.tokens, self.size.batch, self.past, self.seed, stream])


@dataclass(frozen=True, eq=False)
class Scenario:
    """One case of a report."""

    label: str
    steps: tuple[Step, ...]
    # An input that the graph must refuse.
    invalid: bool = False
    # The user named its size, so it must run, even where the model itself does not.
    asked: bool = False
    # Why it must run wherever the model does: "the threshold of 4,096".
    covers: str = ""
    # What is likely to be wrong, if this is the first scenario to fail.
    suspect: str = ""
    # It lies past a condition in the model's code, which may be the model's own check of its inputs.
    is_branch: bool = False

    @classmethod
    def of(cls, size: Size, asked: bool = False) -> "Scenario":
        return cls(str(size), (Step(size),), asked=asked)

    @property
    def length(self) -> int:
        return max(step.length for step in self.steps)

    @property
    def is_too_long(self) -> bool:
        """Whether a whole model is not to run it, for its many cached steps. That leaves a gap.

        So it holds only for a scenario that covers something, and never for one that the user asked for.
        """
        tokens_run = sum(step.size.tokens for step in self.steps if step.past and not step.skipped)
        return tokens_run > MOST_CACHED_TOKENS and bool(self.covers) and not self.asked

    @property
    def plain(self) -> bool:
        """Whether it is a whole number of patches, or a sequence from position 0, with no padding."""
        return all(
            step.positions is None and step.mask is None and not step.given and not any(step.size.remainder)
            for step in self.steps
        )


def source_length(batch: int) -> int:
    """Return the number of an encoder's states that a decoder is given. It is the same in every step."""
    return 5 + 3 * batch


def grid_indices(grid: Grid) -> Positions:
    """Return the row and the column of each patch, as `[2, 1, patches]`."""
    return np.indices(grid).reshape(2, 1, -1)
