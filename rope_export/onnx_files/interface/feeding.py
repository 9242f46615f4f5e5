"""A step as the arrays that a file takes. This is the only code that makes a graph's inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError
from rope_export.core.scenarios import Step
from rope_export.core.schedules import ladder
from rope_export.core.sizes import MAX_ELEMENTS
from rope_export.onnx_files.interface.cache import Cache, along, padded
from rope_export.onnx_files.interface.signature import Role, Signature, TensorInfo

# Finite in fp16, and far enough down that softmax gives exactly 0.
MASKED = -1e4
# A cache that is written in place, and whose size is the caller's choice, gets a multiple of this.
BUFFER = 64
WINDOWED_MASK = ("sliding", "swa", "local")


@dataclass(frozen=True)
class Feeder:
    signature: Signature
    # The inputs that a model or a user dictates, by the file's names. The rest follow from their roles.
    given: Callable[[Step], Arrays] = lambda step: {}
    # What a mask with an axis of queries must hold: a window for the masks that are named so, or for all.
    causal: bool = True
    window: int | None = None
    every_layer_slides: bool = False

    def feeds(self, step: Step, cache: Cache | None = None) -> Arrays:
        self._require_room(step, [info for info in self.signature.inputs if info.role != Role.PAST])
        given = self.given(step) | step.given
        return {info.name: self._array(info, step, given, cache) for info in self.signature.inputs}

    def input(self, name: str, step: Step, cache: Cache | None = None) -> np.ndarray:
        """One input that is not content, at a size at which the content might not fit in memory."""
        info = self._by_name[name]
        self._require_room(step, [info])
        return self._array(info, step, self.given(step) if info.is_described else {}, cache)

    def shape(self, name: str, step: Step) -> tuple[int, ...]:
        info = self._by_name[name]
        return self.given(step)[name].shape if info.is_described else self._shape(info, step)

    @cached_property
    def _by_name(self) -> dict[str, TensorInfo]:
        return {info.name: info for info in self.signature.inputs}

    def _require_room(self, step: Step, inputs: list[TensorInfo]) -> None:
        elements = sum(math.prod(self._shape(info, step)) for info in inputs)
        if elements > MAX_ELEMENTS + 4 * step.size.batch * step.size.tokens:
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
            array = self._made(info, self._shape(info, step), step)
        return np.asarray(array).astype(info.dtype, order="C", copy=False)

    def _random(self, info: TensorInfo, step: Step) -> np.random.Generator:
        return step.random(list(self._by_name).index(info.name))

    def _shape(self, info: TensorInfo, step: Step) -> tuple[int, ...]:
        signature = self.signature
        size = step.size
        layout = signature.cache_layout
        past = signature.fixed("past")
        height, width = (
            side * signature.patch_size + remainder
            for side, remainder in zip(size.grid or (1, 1), size.remainder, strict=True)
        )
        past = past or (
            BUFFER * math.ceil(step.total / BUFFER) if layout == "written in place" else step.past
        )
        samples = signature.first_samples + signature.samples_per_token * (size.tokens - 1)
        total = past + samples
        if layout == "written in place":
            # An operator that writes the cache itself takes the length of the mask for that of the sequence.
            total = (
                max(past, step.total)
                if signature.scatters_cache or not signature.attends_by_length
                else step.total
            )
        lengths = {
            "batch": size.batch,
            "tokens": samples,
            "past": min(past, signature.longest_pasts.get(info.name, past)),
            "total": total,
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

    def _made(self, info: TensorInfo, shape: tuple[int, ...], step: Step) -> np.ndarray:
        height, width = step.size.grid or (1, 1)
        match info.role:
            case Role.MASK:
                return self._mask(info, shape, step)
            case Role.POSITIONS:
                positions = step.positions_on(shape[info.axes.index("axes")] if "axes" in info.axes else 1)
                return arranged(positions, ("axes", "batch", "tokens"), info, shape)
            case Role.COS | Role.SIN | Role.TABLES:
                # Any right tables will do where no model says which.
                angles = step.positions_on(1)[0, ..., None] * np.tile(ladder(1e4, -(-shape[-1] // 2)), 2)
                return as_table((np.cos if info.role == Role.COS else np.sin)(angles)[..., : shape[-1]], info)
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
        counts = {
            Role.PAST_LENGTH: step.past,
            Role.TOTAL_LENGTH: step.total,
            Role.LAST_INDEX: step.total - 1,
            Role.USE_CACHE: step.past > 0,
            Role.ZEROS: 0,
            Role.ENCODER_MASK: 1,
        }
        if info.role in counts:
            return np.full(shape, counts[info.role])
        random = self._random(info, step)
        if info.dtype.kind in "iub":
            return random.integers(0, 1 if info.dtype.kind == "b" else 2, shape)
        return random.standard_normal(shape, np.float32)

    def _mask(self, info: TensorInfo, shape: tuple[int, ...], step: Step) -> np.ndarray:
        if step.size.grid or self.signature.samples_per_token > 1:
            return np.full(shape, len(shape) <= 2 or info.dtype.kind in "iub")
        allowed = step.real_tokens[:, None]
        if "tokens" in info.axes and shape[-2] == step.size.tokens:
            back = np.arange(step.past, step.total)[:, None] - np.arange(step.total)
            windowed = self.every_layer_slides or any(word in info.name.lower() for word in WINDOWED_MASK)
            allowed = allowed & ((back >= 0) | (not self.causal))
            if windowed and self.window:
                # In transformers, a window that looks both ways includes its edges.
                allowed &= np.abs(back) < self.window + (not self.causal)
            # A padding token attends to itself, since a row with no key at all may give NaN.
            allowed |= (back == 0) & ~allowed.any(-1, keepdims=True)
        allowed = padded(allowed, -1, shape[-1], on_left=self.signature.cache_layout != "written in place")
        allowed = arranged(allowed, ("batch", "tokens", "total"), info, shape)
        is_added = "tokens" in info.axes and info.dtype.kind not in "iub"
        return np.where(allowed, 0, MASKED) if is_added else allowed

    def _past(self, info: TensorInfo, shape: tuple[int, ...], step: Step, cache: Cache | None) -> np.ndarray:
        kept = cache.tensors.get(info.name) if cache and step.past else None
        if kept is None and not shape:
            # transformers keeps a layer's window, and the number of its tokens, in the cache.
            return np.array((self.window or 0) if "window" in info.name else step.past)
        if not step.past:
            return np.zeros(shape, info.dtype)
        if kept is None:
            # The same tokens whatever the layout, so that two files can be given one past.
            lengths = [step.past if axis == "past" else n for axis, n in zip(info.axes, shape, strict=True)]
            kept = self._random(info, step).standard_normal(lengths, np.float32)
        layout = self.signature.cache_layout
        if "past" not in info.axes:
            return kept
        axis = info.axes.index("past")
        if layout == "growing":
            return along(kept, axis, slice(-self.signature.longest_pasts.get(info.name, 0), None))
        if layout == "written in place" and kept.shape[axis] > shape[axis]:
            # A ring holds each token in the slot of its position, modulo the number of slots.
            return np.roll(along(kept, axis, slice(-shape[axis], None)), kept.shape[axis], axis)
        return padded(kept, axis, shape[axis], on_left=layout == "left-padded")


def arranged(
    array: np.ndarray, axes: tuple[str, ...], info: TensorInfo, shape: tuple[int, ...]
) -> np.ndarray:
    """From `axes` to those of `info`. An axis that it lacks, or has at length 1, keeps its first entry."""
    array = array[tuple(slice(shape[info.axes.index(axis)]) if axis in info.axes else 0 for axis in axes)]
    kept = [axis for axis in axes if axis in info.axes]
    array = array.transpose([kept.index(axis) for axis in info.axes if axis in kept])
    array = np.expand_dims(array, [place for place, axis in enumerate(info.axes) if axis not in kept])
    fits = all(have in (1, want) for have, want in zip(array.shape, shape, strict=True))
    return np.broadcast_to(array, shape) if fits else np.resize(array, shape)


def as_table(table: np.ndarray, info: TensorInfo) -> np.ndarray:
    """From `[batch, tokens, columns]` to the axes of a cos or sin input."""
    table = table[: info.length("batch")] if "batch" in info.axes else table[0]
    return np.expand_dims(table, [place for place, axis in enumerate(info.axes[:-1]) if not axis])
