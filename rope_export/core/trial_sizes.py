"""The fixed sizes at which graphs and models are tried.

Sizes that depend on the subject, such as both sides of a threshold, are added in `verification/scenarios`.
No two axes of a size are equally long where that can be helped, since equal lengths hide exchanged axes.
"""

from dataclasses import dataclass

from rope_export.core.sizes import Size


def _grid(height: int, width: int, batch: int = 1) -> Size:
    """Return the size of an image of so many patches, with no prefix tokens."""
    return Size(height * width, (height, width), batch)


@dataclass(frozen=True)
class TrialSizes:
    """The sizes for one purpose, for text models and for vision models."""

    lengths: tuple[Size, ...]
    grids: tuple[Size, ...]

    def of(self, is_grid: bool) -> tuple[Size, ...]:
        return self.grids if is_grid else self.lengths


# A graph of the RoPE alone is run at these. Tokens beyond a grid's patches are prefix tokens.
ROPE_GRAPH = TrialSizes(
    lengths=(Size(1), Size(7, batch=3, heads=4, kv_heads=2), Size(2048, heads=2)),
    grids=(
        Size(1, (1, 1)),
        Size(10, (1, 9), heads=2),
        Size(9, (9, 1)),
        Size(20, (3, 5), batch=3, heads=4, kv_heads=2),
        Size(20, (5, 3), batch=2, heads=2),
        Size(201, (14, 14), heads=2),
        Size(3073, (64, 48), heads=2),
    ),
)
# It is given far positions, and those around a threshold, in runs of this size.
ROPE_GRAPH_POSITIONS = Size(16, batch=2, heads=4, kv_heads=2)
# Where the target fixes the sizes, each size is an export of its own, so there are few.
FIXED_ROPE_GRAPH = TrialSizes(lengths=(Size(128),), grids=(_grid(3, 5), _grid(14, 14)))

# A whole model and each of its attention layers are run at these.
WHOLE_MODEL = TrialSizes(
    lengths=(Size(1), Size(7, batch=2), Size(11, batch=3), Size(37), Size(130, batch=2)),
    grids=(_grid(1, 1), _grid(3, 5, batch=2), _grid(5, 3, batch=3), _grid(4, 8), _grid(14, 14)),
)
# These are added where there is a model to compare the outputs with.
WHOLE_MODEL_LARGE = TrialSizes(lengths=(Size(600),), grids=(_grid(16, 40), _grid(40, 16)))

# A file's tables are compared on square grids with these sides, beside every height and every width.
TABLE_SQUARES = (16, 1, 7, 64)

# A file's inner shapes are read at two of these. The later ones suit models that need even or longer sides.
SHAPE_PROBES = TrialSizes(
    lengths=(Size(7, batch=2), Size(11), Size(32, batch=2), Size(16)),
    grids=(_grid(3, 5, batch=2), _grid(7, 11), _grid(8, 4, batch=2), _grid(4, 6), _grid(16, 24)),
)
# These lie past the windows and thresholds of most models.
FAR_SHAPE_PROBE = TrialSizes(lengths=(Size(2**16),), grids=(_grid(48, 80),))
# A fusion holds at the first of these that a file takes. A prime fills no whole number of blocks.
FUSION_PROBES = TrialSizes(
    lengths=tuple(Size(tokens, batch=3) for tokens in (65539, 2**16, 8209, 2053, 2**11, 521, 131, 64, 19)),
    grids=(
        _grid(43, 83, batch=3),
        _grid(48, 80, batch=3),
        _grid(48, 80),
        _grid(16, 24, batch=3),
        _grid(16, 24),
    ),
)
# An angle that is much larger here than at a shape probe grows with the size.
ANGLE_PROBE = TrialSizes(lengths=(Size(48),), grids=(_grid(16, 24),))

# A model is traced at this size. It is above 1 on every axis, and none of the sizes that are verified.
TRACED = TrialSizes(lengths=(Size(13, batch=4),), grids=(_grid(4, 6, batch=5),))
# `patch` compares a trace with the model at these, and a swapped module with the original at the next.
PATCHED_MODEL = TrialSizes(lengths=(Size(7, batch=2), Size(70)), grids=(_grid(6, 4, batch=2), _grid(8, 10)))
SWAPPED_MODULE_GRIDS = ((1, 1), (3, 5), (5, 3), (8, 8), (256, 2), (2, 256))
# Angles in bf16 are plainly wrong by this size.
BF16_PROBE = TrialSizes(lengths=(Size(1024),), grids=(_grid(32, 32),))

# A compiler that needs a range of shapes gets these as its two ends, with these lengths of the past.
COMPILER_EXAMPLES = TrialSizes(
    lengths=(Size(1), Size(128, batch=2, heads=4, kv_heads=2)),
    grids=(_grid(2, 2), Size(256, (16, 16), batch=2, heads=4, kv_heads=2)),
)
COMPILER_EXAMPLE_PASTS = (0, 64)
