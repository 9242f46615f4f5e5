"""Turns a step of a scenario into the arrays that a file takes.

This is the only code that makes a graph's inputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.scenarios import Step, source_length
from rope_export.core.schedules import ladder
from rope_export.core.sizes import MAX_ELEMENTS
from rope_export.onnx_files.interface.cache import Cache, along, padded
from rope_export.onnx_files.interface.patch_layout import PatchLayouts
from rope_export.onnx_files.interface.signature import Role, Signature, TensorInfo

# Finite in fp16, and far enough down that softmax gives exactly 0.
MASKED = -1e4
# A cache that is written in place, and whose size is the caller's choice, gets a multiple of this.
BUFFER = 64
# A mask with one of these words in its name is for layers with a sliding window.
WINDOWED_MASK = ("sliding", "swa", "local")
# The base of the cos and sin tables that are fed where no model says which are right.
DEFAULT_THETA = 1e4
# Ids, positions and the like may add this many values for each token to the limit on the inputs.
EXTRA_ELEMENTS_PER_TOKEN = 4


@dataclass(frozen=True)
class Feeder:
    """Makes a file's inputs from their roles."""

    signature: Signature
    # The inputs that a model or a user dictates, by the file's names. The rest follow from their roles.
    given: Callable[[Step], Arrays] = lambda step: {}
    # What a mask with an axis of queries must hold: a window for the masks that are named so, or for all.
    causal: bool = True
    window: int | None = None
    every_layer_slides: bool = False
    # For a tower that takes all patches as one sequence.
    layouts: PatchLayouts | None = None

    def feeds(self, step: Step, cache: Cache | None = None) -> Arrays:
        """Return all the inputs for a step.

        Args:
            step: The size, positions and padding to feed.
            cache: What the earlier steps returned. Without it, a past is random.

        Raises:
            RequestError: The inputs would be too large.
        """
        self._require_room(step, [info for info in self.signature.inputs if info.role != Role.PAST])
        given = self._dictated(step) | step.given
        return {info.name: self._array(info, step, given, cache) for info in self.signature.inputs}

    def input(self, name: str, step: Step, cache: Cache | None = None) -> np.ndarray:
        """Return one input that is not content, even at a size at which the content would be too large."""
        info = self._by_name[name]
        self._require_room(step, [info])
        return self._array(
            info, step, self._dictated(step) if self.signature.is_dictated(info) else {}, cache
        )

    def shape(self, name: str, step: Step) -> tuple[int, ...]:
        info = self._by_name[name]
        return (
            self._dictated(step)[name].shape if self.signature.is_dictated(info) else self._shape(info, step)
        )

    def _dictated(self, step: Step) -> Arrays:
        if not self.layouts or not self.signature.layout_inputs:
            return self.given(step)
        layout = self.layouts.at(step).inputs
        # Processors put a word before grid_thw.
        return {
            name: layout["grid_thw" if "grid_thw" in name else name] for name in self.signature.layout_inputs
        }

    @cached_property
    def _by_name(self) -> dict[str, TensorInfo]:
        return {info.name: info for info in self.signature.inputs}

    def _require_room(self, step: Step, inputs: list[TensorInfo]) -> None:
        elements = sum(math.prod(self._shape(info, step)) for info in inputs)
        if elements > MAX_ELEMENTS + EXTRA_ELEMENTS_PER_TOKEN * step.size.batch * step.size.tokens:
            raise RequestError(
                f"At {step.size}, the inputs hold {elements:,} values. The limit is {MAX_ELEMENTS:,}.",
                "Use a smaller size.",
            )

    def _array(self, info: TensorInfo, step: Step, given: Arrays, cache: Cache | None) -> np.ndarray:
        if info.name in given:
            array = given[info.name]
        elif info.role == Role.PAST:
            array = self._past(info, self._shape(info, step), step, cache)
        else:
            array = self._from_role(info, self._shape(info, step), step)
        return np.asarray(array).astype(info.dtype, order="C", copy=False)

    def _random(self, info: TensorInfo, step: Step) -> np.random.Generator:
        # Positions do not count, so that a repair which drops them is fed the same content.
        names = [other.name for other in self.signature.inputs if other.role != Role.POSITIONS]
        return step.random(names.index(info.name))

    def _shape(self, info: TensorInfo, step: Step) -> tuple[int, ...]:
        """Return an input's shape, with each dynamic axis at the length that its role has in this step."""
        signature = self.signature
        size = step.size
        height, width = (
            side * signature.patch_size + remainder
            for side, remainder in zip(size.grid or (1, 1), size.remainder, strict=True)
        )
        past = self._past_slots(step)
        samples = signature.first_samples + signature.samples_per_token * (size.tokens - 1)

        lengths = {
            "batch": size.batch,
            "tokens": samples,
            "past": min(past, signature.longest_pasts.get(info.name, past)),
            "total": self._total_length(step, past, samples),
            "source": self._source_length(info, step),
            "height": height,
            "width": width,
            "heads": size.heads,
            "kv_heads": size.kv_heads,
            "channels": 3,
            "axes": 3,
            "ends": 2,
        }
        pairs = zip(info.axes, info.shape, strict=True)
        return tuple(lengths.get(axis, step.other_axes) if dim is None else dim for axis, dim in pairs)

    def _source_length(self, info: TensorInfo, step: Step) -> int:
        """Return the number of an encoder's tokens. A file that makes their keys starts with none cached."""
        if info.role == Role.PAST and not step.past and self.signature.takes_encoder_states:
            return 0
        return self.signature.fixed("source") or source_length(step.size.batch)

    def _past_slots(self, step: Step) -> int:
        """Return the length of a past's axis of tokens, with its empty slots."""
        if fixed := self.signature.fixed("past"):
            return fixed
        if self.signature.cache_layout == "written in place":
            return BUFFER * math.ceil(step.total / BUFFER)
        return step.past

    def _total_length(self, step: Step, past_slots: int, samples: int) -> int:
        """Return the length of a mask's axis of keys."""
        signature = self.signature
        if signature.cache_layout != "written in place":
            return past_slots + samples
        if signature.attends_by_length and not signature.scatters_cache:
            # An operator that writes the cache itself takes the length of the mask for that of the sequence.
            return step.total
        return max(past_slots, step.total)

    def _from_role(self, info: TensorInfo, shape: tuple[int, ...], step: Step) -> np.ndarray:
        """Make an input that is neither given nor a past."""
        height, width = step.size.grid or (1, 1)
        match info.role:
            case Role.MASK:
                return self._mask(info, shape, step)
            case Role.POSITIONS:
                axis_count = shape[info.axes.index("axes")] if "axes" in info.axes else 1
                positions = step.positions_on(axis_count)
                return arranged(positions, ("axes", "batch", "tokens"), info, shape)
            case Role.COS | Role.SIN | Role.TABLES:
                return _default_table(info, shape[-1], step)
            case Role.CACHE_POSITIONS:
                return np.resize(np.arange(step.past, step.total), shape)
            case Role.GRID:
                return np.resize([1, height, width] if "thw" in info.name else [height, width], shape)
            case Role.IMAGE_SIZES:
                return np.resize(
                    [height * self.signature.patch_size, width * self.signature.patch_size], shape
                )
            case Role.SEQUENCE_ENDS:
                return np.linspace(0, step.size.tokens, shape[0])
            case Role.IDS:
                return self._random(info, step).integers(0, self.signature.vocab_size, shape)

        fill_values = {
            Role.PAST_LENGTH: step.past,
            Role.TOTAL_LENGTH: step.total,
            Role.LAST_INDEX: step.total - 1,
            Role.USE_CACHE: step.past > 0,
            Role.ZEROS: 0,
            Role.FLAG: False,
            Role.ENCODER_MASK: 1,
        }
        if info.role in fill_values:
            return np.full(shape, fill_values[info.role])

        random = self._random(info, step)
        if info.dtype.kind == "b":
            return random.integers(0, 1, shape)
        if info.dtype.kind in "iu":
            return random.integers(0, 2, shape)
        return random.standard_normal(shape, np.float32)

    def _mask(self, info: TensorInfo, shape: tuple[int, ...], step: Step) -> np.ndarray:
        """Make a mask: either of ones for the keys that may be attended to, or to be added to the scores."""
        is_float = info.dtype.kind not in "iub"
        if step.size.grid or self.signature.samples_per_token > 1:
            # Nothing is masked in an image or a waveform.
            is_added = is_float and len(shape) > 2
            return np.full(shape, not is_added)

        allowed = step.real_tokens[:, None]
        if "tokens" in info.axes and shape[-2] == step.size.tokens:
            allowed = self._allowed_for_each_query(allowed, info, step)
        allowed = padded(allowed, -1, shape[-1], on_left=self.signature.cache_layout != "written in place")
        allowed = arranged(allowed, ("batch", "tokens", "total"), info, shape)

        is_added = is_float and "tokens" in info.axes
        return np.where(allowed, 0, MASKED) if is_added else allowed

    def _allowed_for_each_query(self, real_keys: np.ndarray, info: TensorInfo, step: Step) -> np.ndarray:
        """Return which keys each query may attend to, as `[batch, tokens, total]`."""
        distance_back = np.arange(step.past, step.total)[:, None] - np.arange(step.total)
        allowed = real_keys & ((distance_back >= 0) | (not self.causal))

        is_windowed = self.every_layer_slides or any(word in info.name.lower() for word in WINDOWED_MASK)
        if is_windowed and self.window:
            # In transformers, a window that looks both ways includes its edges.
            reach = self.window if self.causal else self.window + 1
            allowed &= np.abs(distance_back) < reach

        # A padding token attends to itself, since a row with no key at all may give NaN.
        allowed |= (distance_back == 0) & ~allowed.any(-1, keepdims=True)
        return allowed

    def _past(self, info: TensorInfo, shape: tuple[int, ...], step: Step, cache: Cache | None) -> np.ndarray:
        """Make a past from what the cache has kept, or else from zeros or random numbers."""
        kept = cache.tensors.get(info.name) if cache and step.past else None
        if kept is None and not shape:
            # transformers keeps a layer's window, and the number of its tokens, in the cache.
            if "window" in info.name:
                return np.array(self.window or 0)
            return np.array(step.past)
        if not step.past:
            return np.zeros(shape, info.dtype)

        if kept is None:
            # The tokens are the same whatever the layout, so that two files can be given one past.
            pairs = zip(info.axes, shape, strict=True)
            lengths = [step.past if axis == "past" else length for axis, length in pairs]
            kept = self._random(info, step).standard_normal(lengths, np.float32)
        return self._in_cache_layout(kept, info, shape)

    def _in_cache_layout(self, kept: np.ndarray, info: TensorInfo, shape: tuple[int, ...]) -> np.ndarray:
        """Put the earlier tokens into the slots in which the file expects them."""
        if "past" not in info.axes:
            return kept
        axis = info.axes.index("past")
        layout = self.signature.cache_layout

        if layout == "growing":
            # A slice from -0 keeps every token.
            longest = self.signature.longest_pasts.get(info.name, 0)
            return along(kept, axis, slice(-longest, None))
        if layout == "written in place" and kept.shape[axis] > shape[axis]:
            # A ring holds each token in the slot of its position, modulo the number of slots.
            latest = along(kept, axis, slice(-shape[axis], None))
            return np.roll(latest, kept.shape[axis], axis)
        return padded(kept, axis, shape[axis], on_left=layout == "left-padded")


def _default_table(info: TensorInfo, columns: int, step: Step) -> np.ndarray:
    """Make the cos or sin table of a plain RoPE. Any right tables will do where no model says which."""
    frequencies = ladder(DEFAULT_THETA, math.ceil(columns / 2))
    angles = step.positions_on(1)[0, ..., None] * np.tile(frequencies, 2)
    table = np.cos(angles) if info.role == Role.COS else np.sin(angles)
    return as_table(table[..., :columns], info)


def arranged(
    array: np.ndarray, axes: tuple[str, ...], info: TensorInfo, shape: tuple[int, ...]
) -> np.ndarray:
    """Rearrange an array to the axes of an input.

    Of an axis that the input lacks, or has at length 1, the first entry is kept.

    Args:
        array: The values.
        axes: The role of each axis of `array`.
        info: The input.
        shape: The shape that the input is to have.
    """
    index = tuple(slice(shape[info.axes.index(axis)]) if axis in info.axes else 0 for axis in axes)
    array = array[index]

    shared_axes = [axis for axis in axes if axis in info.axes]
    array = array.transpose([shared_axes.index(axis) for axis in info.axes if axis in shared_axes])
    array = np.expand_dims(array, [place for place, axis in enumerate(info.axes) if axis not in shared_axes])

    broadcasts = all(length in (1, wanted) for length, wanted in zip(array.shape, shape, strict=True))
    return np.broadcast_to(array, shape) if broadcasts else np.resize(array, shape)


def as_table(table: np.ndarray, info: TensorInfo) -> np.ndarray:
    """Rearrange a table of `[batch, tokens, columns]` to the axes of a cos or sin input."""
    table = table[: info.length("batch")] if "batch" in info.axes else table[0]
    return np.expand_dims(table, [place for place, axis in enumerate(info.axes[:-1]) if not axis])
