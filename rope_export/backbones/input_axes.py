"""Finds which axes of a model's inputs follow the size, by changing one part of the size at a time.

The parts of a size are "batch", and either "tokens" or "height" and "width". A dynamic axis is named after
the parts that change it, such as "height_x_width".
"""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from rope_export.backbones.inputs import (
    ENCODER_MASK,
    ENCODER_STATES,
    Custom,
    DecoderTokens,
    Image,
    Inputs,
    InputsError,
    Sound,
)
from rope_export.core.dtypes import Dims
from rope_export.core.errors import RequestError
from rope_export.core.sizes import MAX_TOKENS, Size
from rope_export.core.trial_sizes import TRACED
from rope_export.onnx_files.interface.roles import Description, role_by_name
from rope_export.onnx_files.interface.signature import Role, Signature, TensorInfo

# This joins the parts of the size in the name of an axis that follows several.
AXIS_JOINER = "_x_"
# The search for a part of the size gives up at this multiple of the length that it must give.
MAX_SHRINKAGE = 64


def traced_size(inputs: Inputs) -> Size:
    """Return the size at which a model with dynamic sizes is traced."""
    [size] = TRACED.of(inputs.grid)
    if size.grid:
        merge = getattr(inputs, "merge", 1)
        height, width = (side * merge for side in size.grid)
        size = replace(size, tokens=height * width, grid=(height, width))
    return size if inputs.batched else replace(size, batch=1)


def _with_part(size: Size, part: str, length: int) -> Size:
    """Return `size` with one of its parts changed."""
    if part == "batch":
        return replace(size, batch=length)
    if part == "tokens":
        return replace(size, tokens=length)
    assert size.grid is not None
    grid = (length, size.grid[1]) if part == "height" else (size.grid[0], length)
    return replace(size, tokens=grid[0] * grid[1], grid=grid)


def lengths_of(size: Size) -> dict[str, int]:
    """Return the length of each part of a size, by the part's name."""
    sides = {"height": size.grid[0], "width": size.grid[1]} if size.grid else {"tokens": size.tokens}
    return {"batch": size.batch} | sides


def dynamic_dims(inputs: Inputs, size: Size | None = None) -> dict[str, Dims]:
    """Return each input's axes: a name for one that follows the size, and the length of any other."""
    size = size or traced_size(inputs)
    arrays_if_doubled = {
        part: inputs.make(_with_part(size, part, 2 * length))
        for part, length in lengths_of(size).items()
        if inputs.batched or part != "batch"
    }

    def dim_of(name: str, index: int, length: int) -> int | str:
        if isinstance(inputs, DecoderTokens) and name in (ENCODER_STATES, ENCODER_MASK) and index == 1:
            return "source"
        parts = [part for part, arrays in arrays_if_doubled.items() if arrays[name].shape[index] != length]
        if not parts:
            return length
        batch_last = sorted(parts, key=lambda part: part == "batch")
        return AXIS_JOINER.join(batch_last)

    return {
        name: tuple(dim_of(name, index, length) for index, length in enumerate(array.shape))
        for name, array in inputs.make(size).items()
    }


def describe(inputs: Inputs) -> Description:
    """Return the role, the type and the axes of each of a model's inputs, to match a file's inputs with."""
    size = replace(traced_size(inputs), batch=1)
    examples = inputs.make(size)
    described = {}
    for name, dims in dynamic_dims(inputs, size).items():
        axes = tuple(dim if isinstance(dim, str) else "" for dim in dims)
        role = _role(inputs, name, examples[name], axes)
        described[name] = TensorInfo(name, role, examples[name].dtype, axes)

    patch_size = inputs.patch_size if isinstance(inputs, Image) else None
    return Description(described, patch_size, getattr(inputs, "merge", None))


def _role(inputs: Inputs, name: str, example: np.ndarray, axes: tuple[str, ...]) -> Role:
    if "source" in axes:
        return Role.DATA if name == ENCODER_STATES else Role.ENCODER_MASK
    if isinstance(inputs, Sound):
        return Role.DATA
    if not isinstance(inputs, Custom):
        if inputs.grid:
            return Role.PIXELS
        return Role.IDS if name == inputs.name else Role.MASK

    if axes[-1:] != ("tokens",) or example.dtype.kind not in "iub":
        return Role.DATA
    # A user's plain mask and plain positions are varied like any others, with padding and far positions.
    role = role_by_name(name)
    if role == Role.MASK and example.ndim == 2 and example.all():
        return role
    if role == Role.POSITIONS and (example == np.arange(example.shape[-1])).all():
        return role
    return Role.DATA


@dataclass(frozen=True)
class _FixedAxis:
    """An axis that follows the size in the model, and has a fixed length in the file."""

    input_name: str
    index: int
    # The parts of the size that it follows.
    parts: list[str]
    length: int


def with_own_sizes(signature: Signature, inputs: Inputs, asked: list[Size]) -> Signature:
    """Add to a file's signature the size at which a user's function gives the lengths that the file fixes.

    Args:
        inputs: How the model is fed. The signature stays as it is unless this is a `Custom`.
        asked: The sizes that the user asked for. The first decides what the file leaves open.

    Raises:
        RequestError: Several grids give the file's lengths and none was asked for, or no size gives them.
    """
    fixed_axes = _fixed_axes(signature)
    if not isinstance(inputs, Custom) or not fixed_axes:
        return signature

    size = replace(asked[0] if asked else traced_size(inputs), batch=1)
    settled: dict[str, int] = {}
    # Axes that one part of the size decides come first, and may leave one unknown in the others.
    for axis in sorted(fixed_axes, key=lambda axis: len(axis.parts)):
        unknown = [part for part in axis.parts if part not in settled]
        if len(unknown) > 1 and "batch" in unknown:
            settled["batch"] = size.batch
            unknown.remove("batch")
        if len(unknown) > 1 and not asked:
            raise RequestError(
                f"An axis of {axis.input_name} is fixed at {axis.length}, which several grids give.",
                "Say which with --grid HxW.",
            )
        if not unknown:
            continue

        sought, *others = unknown
        settled |= {part: lengths_of(size)[part] for part in others}
        settled[sought] = _solve_for(sought, axis, inputs, size)
        size = _with_part(size, sought, settled[sought])

    _require_fit(inputs.make(size), fixed_axes)
    return replace(signature, settled=settled, patch_size=1)


def _fixed_axes(signature: Signature) -> list[_FixedAxis]:
    axes = {}
    for info in signature.having(Role.DATA):
        for index, (axis_name, length) in enumerate(zip(info.axes, info.shape, strict=True)):
            if info.model_name and axis_name and length:
                parts = axis_name.split(AXIS_JOINER)
                axes[info.model_name, index] = _FixedAxis(info.model_name, index, parts, length)
    return list(axes.values())


def _solve_for(part: str, axis: _FixedAxis, inputs: Custom, size: Size) -> int:
    """Return the least length of one part of the size at which an axis reaches the file's length."""

    def length_at(count: int) -> int:
        try:
            return inputs.make(_with_part(size, part, count))[axis.input_name].shape[axis.index]
        except InputsError:
            return 0

    limit = min(MAX_SHRINKAGE * axis.length, MAX_TOKENS)
    upper = 1
    while length_at(upper) < axis.length and upper < limit:
        upper *= 2
    if upper == 1:
        return 1
    return bisect.bisect_left(range(upper), axis.length, lo=upper // 2 + 1, key=length_at)


def _require_fit(arrays: Mapping[str, np.ndarray], fixed_axes: list[_FixedAxis]) -> None:
    for axis in fixed_axes:
        if arrays[axis.input_name].shape[axis.index] != axis.length:
            raise RequestError(
                f"The file fixes axis {axis.index} of {axis.input_name} at {axis.length}, "
                "which the inputs' function never gives.",
                "Describe the inputs that the file was exported with.",
            )
