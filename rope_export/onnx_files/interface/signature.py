"""The role of each input and output of a file, and of each of their axes."""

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
    # Which of an encoder's states a decoder attends to. They are all real here.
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
    PRESENT = "present"
    OUTPUT = "output"


CONTENT = (Role.IDS, Role.EMBEDDINGS, Role.PIXELS, Role.DATA)
# growing: the past is as long as what came before. left-padded and written in place: it has a fixed size, and
# new tokens follow its end, or are written into it after those that came before.
CacheLayout = Literal["growing", "left-padded", "written in place"]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    role: Role
    dtype: np.dtype
    # The role of each axis: batch, tokens, past, total, height, width, axes, heads, kv_heads, or "".
    axes: tuple[str, ...] = ()
    # None where an axis is dynamic.
    shape: tuple[int | None, ...] = ()
    # The model's name for this input.
    model_name: str | None = None
    # For a user's own input: whether it tells where tokens are, such as a grid, and not what they hold.
    says_where: bool = False

    @property
    def is_described(self) -> bool:
        """The axes of a user's own input follow the size in ways that only their function knows."""
        return self.role == Role.DATA and self.model_name is not None

    def length(self, axis: str) -> int | None:
        return self.shape[self.axes.index(axis)] if axis in self.axes else None

    def __str__(self) -> str:
        dims = (axis or "?" if dim is None else dim for axis, dim in zip(self.axes, self.shape, strict=True))
        return f"{self.role} [{', '.join(map(str, dims))}]" if self.axes else str(self.role)


@dataclass(frozen=True)
class CacheEntry:
    """One tensor of the cache: the input that takes it, and the output that returns it."""

    past: str | None
    present: str | None
    layer: int
    # "key", "value", or the name of a recurrent state.
    kind: str
    # The axis of the tokens. A recurrent state has none.
    axis: int | None
    only_new: bool = False


@dataclass(frozen=True)
class Signature:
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
    # GroupQueryAttention rotates. It numbers a prompt's tokens itself, whatever positions it is given.
    counts_positions: bool = False
    scatters_cache: bool = False
    # Sizes that no single axis shows, as the user's own inputs or a request settled them.
    settled: Mapping[str, int] = field(default_factory=dict)

    def having(self, *roles: Role) -> list[TensorInfo]:
        return [info for info in self.inputs if info.role in roles]

    def has_axis(self, role: str) -> bool:
        return any(role in axis.split("_x_") for info in self.inputs for axis in info.axes)

    def fixed(self, axis: str) -> int | None:
        """The length at which the file fixes an axis."""
        return self._fixed_axes[axis]

    @cached_property
    def _fixed_axes(self) -> dict[str, int | None]:
        return {axis: self._fixed(axis) for axis in ("batch", "tokens", "past", "total", "height", "width")}

    def _fixed(self, axis: str) -> int | None:
        if axis in self.settled:
            return self.settled[axis]
        lengths = [
            length
            for info in self.inputs
            # A mask of one row of queries serves any number of tokens.
            if (length := info.length(axis))
            and not (info.role == Role.MASK and axis == "tokens" and length == 1)
            if not info.is_described
        ]
        if axis == "tokens" and not lengths and not self.decodes:
            return self._fixed("total")
        return max(lengths, default=None)

    @property
    def is_resampled(self) -> bool:
        """Whether attention has other tokens than the input."""
        return (self.positions_per_token, self.first_samples, self.samples_per_token) != (1, 1, 1)

    @property
    def has_other_axes(self) -> bool:
        """Whether an input has a dynamic axis whose role is not known."""
        inputs = (info for info in self.inputs if not info.is_described)
        return any(("", None) in zip(info.axes, info.shape, strict=False) for info in inputs)

    @cached_property
    def takes_grid(self) -> bool:
        return bool(self.having(Role.GRID))

    @cached_property
    def two_dimensional(self) -> bool:
        return self.takes_grid or self.has_axis("height")

    @property
    def static(self) -> bool:
        return not self.takes_grid and all(None not in info.shape for info in self.inputs)

    @cached_property
    def decodes(self) -> bool:
        return any(info.shape for info in self.having(Role.PAST))

    @cached_property
    def cache_layout(self) -> CacheLayout:
        past = self.fixed("past")
        if self.scatters_cache or (past and (self.attends_by_length or self.fixed("total") == past)):
            return "written in place"
        return "left-padded" if past else "growing"

    @cached_property
    def capacity(self) -> int | None:
        """The most tokens that a sequence can have."""
        return None if self.recycles_cache else self.slots

    @cached_property
    def slots(self) -> int | None:
        """The most tokens that one step can attend to, where the file's fixed sizes limit that."""
        past = self.fixed("past")
        if not self.decodes or past is None:
            return self.fixed("total") if self.decodes else self.fixed("tokens")
        if self.cache_layout == "written in place":
            return self.fixed("total") or past
        return past + (self.fixed("tokens") or 1)

    @property
    def pads(self) -> tuple[str, ...]:
        """The sides on which a sequence can be padded."""
        if not self.having(Role.MASK) or self.needs_full_past or self.is_resampled:
            return ()
        if not self.attends_by_length:
            return "left", "right"
        keeps_own_window = any(entry.kind == "key" and entry.axis is None for entry in self.cache)
        return () if keeps_own_window else ("right",)

    @property
    def unspecified_presents(self) -> set[str | None]:
        """The operator leaves their unused rows as it finds them. The steps that read them judge the rest."""
        return {entry.present for entry in self.cache if entry.past and self.attends_by_length}

    @cached_property
    def needs_full_past(self) -> bool:
        """With a past of fixed size and no mask, no slot can be empty."""
        return self.cache_layout == "left-padded" and not self.having(Role.MASK)

    @cached_property
    def takes_positions(self) -> bool:
        """Whether any position can be given to any token. Not where positions also index the cache."""
        counts = any("length" in entry.kind for entry in self.cache) or self.having(
            Role.CACHE_POSITIONS, Role.PAST_LENGTH
        )
        if self.counts_positions or (self.scatters_cache and not counts):
            return False
        return bool(self.having(Role.POSITIONS, Role.COS))

    def is_refusal(self, outputs: Arrays) -> bool:
        """Tell whether every output holds NaN, apart from the cache, whose values are never rotated."""
        presents = {entry.present for entry in self.cache}
        return all(np.isnan(array).any() for name, array in outputs.items() if name not in presents)

    def fitted(self, size: Size) -> Size:
        """The nearest size that the file's fixed axes allow."""
        size = replace(size, batch=self.fixed("batch") or (size.batch if self.has_axis("batch") else 1))
        if size.grid is None:
            return replace(size, tokens=self.fixed("tokens") or size.tokens)
        (height, below), (width, beside) = (
            divmod(pixels, self.patch_size) if (pixels := self.fixed(axis)) else (side, remainder)
            for axis, side, remainder in zip(("height", "width"), size.grid, size.remainder, strict=True)
        )
        height, width = (-(-side // self.merge) * self.merge for side in (height, width))
        return replace(size, tokens=height * width, grid=(height, width), remainder=(below, beside))

    def fixed_at(self, size: Size, feeds: Arrays) -> Self:
        """With the shapes of `feeds`, which were made for `size`."""
        settled = {"batch": size.batch, "tokens": size.tokens}
        if size.grid:
            settled |= {"height": size.grid[0] * self.patch_size, "width": size.grid[1] * self.patch_size}
        inputs = tuple(replace(info, shape=feeds[info.name].shape) for info in self.inputs)
        return replace(self, inputs=inputs, settled=settled)

    def described(self) -> dict[str, dict[str, str]]:
        return {
            "inputs": {info.name: str(info) for info in self.inputs},
            "outputs": {info.name: str(info) for info in self.outputs},
        }
