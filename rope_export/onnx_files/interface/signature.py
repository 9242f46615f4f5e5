"""A file's signature: the role of each of its inputs and outputs, and of each of their axes.

A role says what a tensor is for, such as token ids, a mask or positions. "Content" is the inputs that hold
what the tokens are, as opposed to where they are. A "past" is an input that takes a tensor of the KV cache,
and a "present" is the output that returns it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Literal, Self

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.sizes import Size


class Role(StrEnum):
    IDS = "ids"
    EMBEDDINGS = "embeddings"
    PIXELS = "pixels"
    # Any other content: q and k, or what a user's function makes.
    DATA = "data"
    MASK = "mask"
    # Which of an encoder's states a decoder attends to.
    ENCODER_MASK = "encoder mask"
    POSITIONS = "positions"
    COS = "cos"
    SIN = "sin"
    # Angles, or cos and sin, in a form that is not known.
    TABLES = "tables"
    GRID = "grid"
    IMAGE_SIZES = "image sizes"
    # Where each image's patches start and end, in a tower that takes them all as one sequence.
    SEQUENCE_ENDS = "sequence ends"
    PAST = "past"
    # Where in the cache each new token goes.
    CACHE_POSITIONS = "cache positions"
    PAST_LENGTH = "past length"
    TOTAL_LENGTH = "total length"
    # GroupQueryAttention's seqlens_k: the total length, less one.
    LAST_INDEX = "last index"
    USE_CACHE = "cache switch"
    # Token types and the like, for which 0 is the plain choice.
    ZEROS = "zeros"
    # One truth value, as TorchScript's exporter makes of an argument's default. It is fed False.
    FLAG = "flag"
    PRESENT = "present"
    OUTPUT = "output"


# The kinds of cross-attention's entries in the cache start with this.
CROSS = "encoder_"
CONTENT = (Role.IDS, Role.EMBEDDINGS, Role.PIXELS, Role.DATA)
# growing: The past is as long as what came before.
# left-padded: The past has a fixed size, and new tokens follow its end.
# written in place: The past has a fixed size, and new tokens are written into it after the earlier ones.
CacheLayout = Literal["growing", "left-padded", "written in place"]


@dataclass(frozen=True)
class TensorInfo:
    """One input or output of a file."""

    name: str
    role: Role
    dtype: np.dtype
    # The role of each axis: batch, tokens, past, total, height, width, axes, heads, kv_heads, or "".
    # An axis of an encoder's tokens, in a decoder's input, is "source".
    axes: tuple[str, ...] = ()
    # None where an axis is dynamic.
    shape: tuple[int | None, ...] = ()
    # The model's name for this input.
    model_name: str | None = None
    # For a user's own input: whether it tells where tokens are, such as a grid, and not what they hold.
    says_where: bool = False

    @property
    def is_described(self) -> bool:
        """Tell whether this is a user's own input. Only their function knows how it follows the size."""
        return self.role == Role.DATA and self.model_name is not None

    @property
    def has_channels_last(self) -> bool:
        return self.role == Role.PIXELS and self.axes[-1] == "channels"

    def length(self, axis: str) -> int | None:
        """Return the length of the axis with this role, or None if it is dynamic or absent."""
        return self.shape[self.axes.index(axis)] if axis in self.axes else None

    def __str__(self) -> str:
        if not self.axes:
            return str(self.role)
        labels = []
        for axis, length in zip(self.axes, self.shape, strict=True):
            if length is None:
                labels.append(axis or "?")
            else:
                labels.append(str(length))
        return f"{self.role} [{', '.join(labels)}]"


@dataclass(frozen=True)
class CacheEntry:
    """One tensor of the cache: the input that takes it, and the output that returns it."""

    past: str | None
    present: str | None
    layer: int
    # "key", "value", "encoder_key", "encoder_value", or the name of a recurrent state.
    kind: str
    # The axis of the tokens. A recurrent state has none.
    axis: int | None
    # Whether the present holds only the new tokens, which the caller must append to the past.
    only_new: bool = False

    @property
    def is_cross(self) -> bool:
        """Tell whether it is cross-attention's. That is made from an encoder's states once, and then kept."""
        return self.kind.startswith(CROSS)


@dataclass(frozen=True)
class Signature:
    """All that is needed to make a file's inputs at any size, and to carry its cache from step to step."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...] = ()
    cache: tuple[CacheEntry, ...] = ()
    patch_size: int = 1
    # Each side of a grid is a multiple of this.
    merge: int = 1
    vocab_size: int = 2
    # The last position that the file says it takes. `file_limits` drops it unless the file stops there.
    last_position: int | None = None
    # Whether a cache of fixed size goes on once it is full, by writing over its oldest entries.
    recycles_cache: bool = False
    # More than 1 where the file upsamples its input ahead of attention.
    positions_per_token: int = 1
    # Where convolutions shorten a waveform: its length for one token, and for each further one.
    first_samples: int = 1
    samples_per_token: int = 1
    # For each past that the file itself cuts short, as to a window: the most tokens that it returns.
    longest_pasts: Mapping[str, int] = field(default_factory=dict)
    # Attention is told a length for each row in place of a mask, so real tokens must come first.
    attends_by_length: bool = False
    # The file says that padding on the left gives an error or NaN, and is held to that.
    refuses_left_padding: bool = False
    # GroupQueryAttention rotates. It numbers a prompt's tokens itself, whatever positions it is given.
    counts_positions: bool = False
    # Whether a scatter operator writes the new tokens into the past.
    scatters_cache: bool = False
    # Sizes that no single axis shows, as the user's own inputs or a request settled them.
    settled: Mapping[str, int] = field(default_factory=dict)
    # For a tower whose order of patches is known: the inputs that follow from grid_thw. Otherwise None.
    layout_inputs: frozenset[str] | None = None

    def having(self, *roles: Role) -> list[TensorInfo]:
        """Return the inputs that have one of these roles."""
        return [info for info in self.inputs if info.role in roles]

    @property
    def image_patch_size(self) -> int | None:
        """The size of a patch, if the file takes an image."""
        return self.patch_size if self.having(Role.PIXELS) else None

    def has_axis(self, role: str) -> bool:
        """Tell whether an input has an axis with this role, alone or as a factor of one named "a_x_b"."""
        return any(role in axis.split("_x_") for info in self.inputs for axis in info.axes)

    def fixed(self, axis: str) -> int | None:
        """Return the length at which the file fixes an axis, or None if it does not."""
        return self._fixed_axes[axis]

    @cached_property
    def _fixed_axes(self) -> dict[str, int | None]:
        axes = ("batch", "tokens", "past", "total", "source", "height", "width")
        return {axis: self._fixed(axis) for axis in axes}

    def _fixed(self, axis: str) -> int | None:
        if axis in self.settled:
            return self.settled[axis]

        lengths = []
        for info in self.inputs:
            length = info.length(axis)
            # A mask of one row of queries serves any number of tokens.
            is_broadcast = info.role == Role.MASK and axis == "tokens" and length == 1
            if length and not is_broadcast and not info.is_described:
                lengths.append(length)

        if axis == "tokens" and not lengths and not self.decodes:
            return self._fixed("total")
        return max(lengths, default=None)

    @property
    def is_resampled(self) -> bool:
        """Tell whether attention has other tokens than the input."""
        return (self.positions_per_token, self.first_samples, self.samples_per_token) != (1, 1, 1)

    @property
    def has_other_axes(self) -> bool:
        """Tell whether an input has a dynamic axis whose role is not known."""
        inputs = (info for info in self.inputs if not self.is_dictated(info))
        return any(("", None) in zip(info.axes, info.shape, strict=False) for info in inputs)

    def is_dictated(self, info: TensorInfo) -> bool:
        """Tell whether only a user's function or a tower's layout knows how an input follows the size."""
        return info.is_described or info.name in (self.layout_inputs or ())

    @property
    def takes_several_images(self) -> bool:
        """Tell whether a tower is told where each of any number of images ends."""
        lists = self.having(Role.GRID, Role.SEQUENCE_ENDS)
        return bool(self.layout_inputs and lists) and all(info.shape[:1] == (None,) for info in lists)

    @cached_property
    def takes_encoder_states(self) -> bool:
        return any("source" in info.axes for info in self.having(Role.DATA))

    @cached_property
    def takes_grid(self) -> bool:
        return bool(self.having(Role.GRID))

    @cached_property
    def two_dimensional(self) -> bool:
        return self.takes_grid or self.has_axis("height") or bool(self.layout_inputs)

    @property
    def static(self) -> bool:
        return not self.takes_grid and all(None not in info.shape for info in self.inputs)

    @cached_property
    def decodes(self) -> bool:
        """Tell whether the file takes a past that is more than a scalar counter."""
        return any(info.shape for info in self.having(Role.PAST))

    @cached_property
    def cache_layout(self) -> CacheLayout:
        if self.scatters_cache:
            return "written in place"
        past = self.fixed("past")
        if not past:
            return "growing"
        if self.attends_by_length or self.fixed("total") == past:
            return "written in place"
        return "left-padded"

    @cached_property
    def capacity(self) -> int | None:
        """Return the most tokens that a sequence can have, or None if there is no limit."""
        return None if self.recycles_cache else self.slots

    @cached_property
    def slots(self) -> int | None:
        """Return the most tokens that one step can attend to, where the file's fixed sizes limit that."""
        if not self.decodes:
            return self.fixed("tokens")
        past = self.fixed("past")
        if past is None:
            return self.fixed("total")
        if self.cache_layout == "written in place":
            return self.fixed("total") or past
        return past + (self.fixed("tokens") or 1)

    @property
    def pads(self) -> tuple[str, ...]:
        """Return the sides on which a sequence can be padded."""
        if not self.having(Role.MASK) or self.needs_full_past or self.is_resampled:
            return ()
        if not self.attends_by_length:
            return "left", "right"
        keeps_own_window = any(entry.kind == "key" and entry.axis is None for entry in self.cache)
        return () if keeps_own_window else ("right",)

    @property
    def unspecified_presents(self) -> set[str | None]:
        """Return the names of the presents whose unused rows may hold anything.

        The operator leaves those rows as it finds them. The steps that read a present judge the rest.
        """
        return {entry.present for entry in self.cache if entry.past and self.attends_by_length}

    @cached_property
    def needs_full_past(self) -> bool:
        """Tell whether no slot of the past can be empty: it has a fixed size, and there is no mask."""
        return self.cache_layout == "left-padded" and not self.having(Role.MASK)

    @property
    def least_past(self) -> int:
        """The fewest tokens that can come before a step."""
        return (self.fixed("past") or 0) if self.needs_full_past else 0

    @cached_property
    def takes_positions(self) -> bool:
        """Tell whether any position can be given to any token."""
        if self.counts_positions or self.layout_inputs:
            return False
        has_counter = any("length" in entry.kind for entry in self.cache)
        has_write_index = has_counter or bool(self.having(Role.CACHE_POSITIONS, Role.PAST_LENGTH))
        if self.scatters_cache and not has_write_index:
            # The positions then also index the cache.
            return False
        return bool(self.having(Role.POSITIONS, Role.COS))

    def is_refusal(self, outputs: Arrays) -> bool:
        """Tell whether every output holds NaN, apart from the cache, whose values are never rotated."""
        presents = {entry.present for entry in self.cache}
        return all(np.isnan(array).any() for name, array in outputs.items() if name not in presents)

    def fitted(self, size: Size) -> Size:
        """Return the nearest size that the file's fixed axes allow."""
        wanted_batch = size.batch if self.has_axis("batch") else 1
        size = replace(size, batch=self.fixed("batch") or wanted_batch)
        if size.grid is None:
            return replace(size, tokens=self.fixed("tokens") or size.tokens)

        height, below = self._fitted_side("height", size.grid[0], size.remainder[0])
        width, beside = self._fitted_side("width", size.grid[1], size.remainder[1])
        return replace(size, tokens=height * width, grid=(height, width), remainder=(below, beside))

    def _fitted_side(self, axis: str, patches: int, remainder: int) -> tuple[int, int]:
        """Return the number of patches along one side of an image, and of the pixels left over."""
        if pixels := self.fixed(axis):
            patches, remainder = divmod(pixels, self.patch_size)
        # The side is rounded up to whole blocks of merged patches.
        patches += -patches % self.merge
        return patches, remainder

    def fixed_at(self, size: Size, feeds: Arrays) -> Self:
        """Return a signature that is fixed at the shapes of `feeds`, which were made for `size`."""
        settled = {"batch": size.batch, "tokens": size.tokens}
        if size.grid:
            sides = np.multiply(size.grid, self.patch_size) + size.remainder
            settled |= dict(zip(("height", "width"), sides.tolist(), strict=True))
        inputs = tuple(replace(info, shape=feeds[info.name].shape) for info in self.inputs)
        return replace(self, inputs=inputs, settled=settled)

    def described(self) -> dict[str, dict[str, str]]:
        """Return the role and axes of each input and output as text, for a report."""
        return {
            "inputs": {info.name: str(info) for info in self.inputs},
            "outputs": {info.name: str(info) for info in self.outputs},
        }
