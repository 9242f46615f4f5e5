"""The range of positions: the one that is judged, and the one that lookup tables are built for."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from rope_export.core.rope import Rope
from rope_export.core.sizes import MAX_TOKENS
from rope_export.core.targets import Target

# The patches along each side of the largest image that is judged.
IMAGE_SIDE = 256
# Lookup tables cover at least this much of a sequence, and this many patches along a side.
MIN_SEQUENCE_POSITIONS = 2**17
IMAGE_POSITIONS = 2**14
# These types hold this many positions exactly, and the first one past them too.
FP32_POSITIONS = 2**24
FP16_POSITIONS = 2**11


class RangeOrigin(Enum):
    """Where the end of a range came from."""

    ASKED = auto()
    # The model's max_position_embeddings, as its scaling stretches that.
    CONTEXT = auto()
    IMAGE = auto()
    # The source states no length, so the range ends at the longest sequence that rope-export handles.
    UNSTATED = auto()
    # The usual length of lookup tables on the target.
    LOOKUPS = auto()


@dataclass(frozen=True)
class PositionRange:
    """The positions from 0 to `last`. On a grid, they number the rows and the columns."""

    count: int
    origin: RangeOrigin

    @classmethod
    def to_judge(cls, max_position: int | None, context: int | None, image_side: int | None = None) -> Self:
        """Return the range over which a file must be right.

        Args:
            max_position: The last position that the user asked for, if any.
            context: The number of positions that a text model is meant for, if it says.
            image_side: The longest side of a vision model's grid, in patches. None for a text model.
        """
        if max_position is not None:
            return cls(max_position + 1, RangeOrigin.ASKED)
        if image_side is not None:
            return cls(image_side, RangeOrigin.IMAGE)
        if context:
            return cls(context, RangeOrigin.CONTEXT)
        return cls(MAX_TOKENS, RangeOrigin.UNSTATED)

    @classmethod
    def to_build(
        cls, rope: Rope, target: Target | None = None, max_position: int | None = None, at_least: int = 0
    ) -> Self:
        """Return the range that new lookup tables cover.

        Args:
            rope: The RoPE that the tables are for.
            target: The target that they are built for, if that is known.
            max_position: The last position that the user asked for. It overrides everything else.
            at_least: A number of positions that the graph is known to need.
        """
        if max_position is not None:
            return cls(max_position + 1, RangeOrigin.ASKED)
        if target and not target.has("Gather"):
            # Such a graph counts its positions in floats, which a device may hold in fp16.
            usual = FP16_POSITIONS
        elif rope.two_dimensional:
            usual = IMAGE_POSITIONS
        elif target and target.group_query and rope.context:
            usual = rope.context
        else:
            usual = max(rope.context, MIN_SEQUENCE_POSITIONS)
        return cls(max(usual, at_least), RangeOrigin.LOOKUPS)

    @property
    def last(self) -> int:
        return self.count - 1

    @property
    def is_stated(self) -> bool:
        """Whether the user or the model gives the range an end."""
        return self.origin is not RangeOrigin.UNSTATED
