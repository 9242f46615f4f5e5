"""Which axes of a model's inputs follow the size, found by changing one part of the size at a time."""

import bisect
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rope_export.backbones.inputs import Custom, Image, Inputs, InputsError
from rope_export.core.dtypes import Dims
from rope_export.core.errors import RequestError
from rope_export.core.sizes import MAX_TOKENS, Size
from rope_export.core.trial_sizes import TRACED
from rope_export.onnx_files.interface.roles import Description, role_by_name
from rope_export.onnx_files.interface.signature import Role, Signature, TensorInfo


def traced_size(inputs: Inputs) -> Size:
    """Return the size at which a model with dynamic sizes is traced."""
    [size] = TRACED.of(inputs.grid)
    if size.grid:
        merge = getattr(inputs, "merge", 1)
        height, width = (side * merge for side in size.grid)
        size = replace(size, tokens=height * width, grid=(height, width))
    return size if inputs.batched else replace(size, batch=1)


def _with(size: Size, axis: str, length: int) -> Size:
    if axis in ("batch", "tokens"):
        return replace(size, batch=length) if axis == "batch" else replace(size, tokens=length)
    assert size.grid is not None
    grid = (length, size.grid[1]) if axis == "height" else (size.grid[0], length)
    return replace(size, tokens=grid[0] * grid[1], grid=grid)


def lengths_of(size: Size) -> dict[str, int]:
    sides = {"height": size.grid[0], "width": size.grid[1]} if size.grid else {"tokens": size.tokens}
    return {"batch": size.batch} | sides


def dynamic_dims(inputs: Inputs, size: Size | None = None) -> dict[str, Dims]:
    """Each axis is named after the parts of the size that change it."""
    size = size or traced_size(inputs)
    changed = {
        axis: inputs.make(_with(size, axis, 2 * length))
        for axis, length in lengths_of(size).items()
        if inputs.batched or axis != "batch"
    }

    def named(name: str, index: int, length: int) -> int | str:
        axes = [axis for axis, arrays in changed.items() if arrays[name].shape[index] != length]
        return "_x_".join(sorted(axes, key=lambda axis: axis == "batch")) or length

    return {
        name: tuple(named(name, index, length) for index, length in enumerate(array.shape))
        for name, array in inputs.make(size).items()
    }


def describe(inputs: Inputs) -> Description:
    size = replace(traced_size(inputs), batch=1)
    examples = inputs.make(size)
    described = {}
    for name, dims in dynamic_dims(inputs, size).items():
        axes = tuple(dim if isinstance(dim, str) else "" for dim in dims)
        role = _role(inputs, name, examples[name], axes)
        described[name] = TensorInfo(name, role, examples[name].dtype, axes)
    return Description(
        described, inputs.patch_size if isinstance(inputs, Image) else None, getattr(inputs, "merge", None)
    )


def _role(inputs: Inputs, name: str, example: np.ndarray, axes: tuple[str, ...]) -> Role:
    if not isinstance(inputs, Custom):
        return Role.PIXELS if inputs.grid else Role.IDS if name == inputs.name else Role.MASK
    # A user's plain mask and plain positions are varied like any others, with padding and far positions.
    role = role_by_name(name) if axes[-1:] == ("tokens",) and example.dtype.kind in "iub" else None
    if role == Role.MASK and example.ndim == 2 and example.all():
        return role
    if role == Role.POSITIONS and (example == np.arange(example.shape[-1])).all():
        return role
    return Role.DATA


def with_own_sizes(signature: Signature, inputs: Inputs, asked: list[Size]) -> Signature:
    """With the size at which a user's function gives the lengths that the file fixes."""
    wanted = {
        (info.model_name, index): (axis.split("_x_"), length)
        for info in signature.having(Role.DATA)
        for index, (axis, length) in enumerate(zip(info.axes, info.shape, strict=True))
        if info.model_name and axis and length
    }
    if not isinstance(inputs, Custom) or not wanted:
        return signature
    size = replace(asked[0] if asked else traced_size(inputs), batch=1)
    settled: dict[str, int] = {}
    # Axes that one part of the size decides come first, and may leave one unknown in the others.
    for place, (axes, length) in sorted(wanted.items(), key=lambda item: len(item[1][0])):
        unknown = [axis for axis in axes if axis not in settled]
        if len(unknown) > 1 and "batch" in unknown:
            settled["batch"] = size.batch
            unknown.remove("batch")
        if len(unknown) > 1 and not asked:
            raise RequestError(
                f"The file fixes {place[0]} at {length}, which several grids give.",
                "Say which with --grid HxW.",
            )
        settled |= {axis: lengths_of(size)[axis] for axis in unknown[1:]}
        if unknown:
            settled[unknown[0]] = _solved(inputs, size, unknown[0], place, length)
            size = _with(size, unknown[0], settled[unknown[0]])
    _require_fit(inputs.make(size), wanted)
    return replace(signature, settled=settled, patch_size=1)


def _solved(inputs: Custom, size: Size, axis: str, place: tuple[str, int], length: int) -> int:
    def length_at(count: int) -> int:
        try:
            return inputs.make(_with(size, axis, count))[place[0]].shape[place[1]]
        except InputsError:
            return 0

    upper = 1
    while length_at(upper) < length and upper < min(64 * length, MAX_TOKENS):
        upper *= 2
    return max(bisect.bisect_left(range(upper), length, upper // 2 + 1, key=length_at), 1) if upper > 1 else 1


def _require_fit(
    arrays: Mapping[str, np.ndarray], wanted: Mapping[tuple[str, int], tuple[list[str], int]]
) -> None:
    for (name, index), (_, length) in wanted.items():
        if arrays[name].shape[index] != length:
            raise RequestError(
                f"The file fixes axis {index} of {name} at {length}, which the inputs' function never gives.",
                "Describe the inputs that the file was exported with.",
            )
