"""Turns a user's example inputs into a scenario for a file."""

import numpy as np

from rope_export.core.errors import brief
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature, TensorInfo

OTHER_VALUES = (
    "The file matches the model on random inputs and not on yours. "
    "Look for a step that depends on their values."
)


def example_scenario(
    examples: Examples | None, signature: Signature, grid: bool, has_model: bool
) -> Scenario | None:
    """Return a scenario of one step on the examples, or None if there are none.

    Args:
        examples: The user's arrays, by the file's or the model's names.
        signature: The file's inputs.
        grid: Whether the tokens are patches on a grid.
        has_model: Whether a model is run on them too.

    Raises:
        RequestError: The file or the model does not take them.
    """
    if examples is None:
        return None
    given = _arrays_by_input(examples, signature, has_model)
    size = _size_of(_axis_lengths(examples, given, signature), signature, grid)

    # Only a mask and positions of the form `[batch, tokens]` become the step's own.
    by_role = {
        info.role: array for info, array in given.items() if info.axes[:1] == ("batch",) and array.ndim == 2
    }
    mask = by_role.get(Role.MASK)
    positions = by_role.get(Role.POSITIONS)
    if mask is not None and mask.shape[1] != size.tokens:
        raise examples.refusal("Its mask is not as long as its tokens.", "Give a prompt, with no past.")
    for info in given:
        if has_model and info.role not in (*CONTENT, *by_role):
            raise examples.refusal(f"{info.name} has a form that the model is not given.", "Leave it out.")

    fed_unchanged = {
        info.name: array for info, array in given.items() if info.role not in by_role or info.role in CONTENT
    }
    step = Step(
        size,
        positions=None if positions is None else np.tile(positions.astype(np.int64), (3, 1, 1)),
        mask=None if mask is None else mask.astype(bool),
        given=fed_unchanged,
    )
    return Scenario(examples.label, (step,), asked=True, suspect=OTHER_VALUES)


def _arrays_by_input(
    examples: Examples, signature: Signature, has_model: bool
) -> dict[TensorInfo, np.ndarray]:
    """Match each array with an input that takes it, and require one for all the content."""
    if has_model:
        # The model is given content, a mask and positions. What else the file takes must follow from those.
        accepted = signature.having(*CONTENT, Role.MASK, Role.POSITIONS)
    else:
        accepted = [info for info in signature.inputs if info.role != Role.PAST]
    by_name = {name: info for info in accepted for name in (info.model_name, info.name) if name}

    given = {}
    for name, array in examples.arrays.items():
        if name not in by_name:
            names = ", ".join(info.name for info in accepted)
            raise examples.refusal(f"{brief(name)} is none of the inputs that can be given.", f"Use {names}.")
        _require_fit(examples, by_name[name], array)
        given[by_name[name]] = array

    for info in signature.having(*CONTENT):
        if info not in given:
            raise examples.refusal(f"It lacks {info.name}.", "Add it.")
    return given


def _axis_lengths(
    examples: Examples, given: dict[TensorInfo, np.ndarray], signature: Signature
) -> dict[str, int]:
    """Return the batch, tokens, height and width that the arrays show. They must all agree."""
    lengths: dict[str, int] = {}
    for info, array in given.items():
        if info.is_described:
            continue
        for axis, length in zip(info.axes, array.shape, strict=False):
            if axis == "total" and not signature.decodes:
                axis = "tokens"
            if axis not in ("batch", "tokens", "height", "width"):
                continue
            if lengths.get(axis, length) != length:
                raise examples.refusal(f"Its arrays disagree on the {axis}.", "Save those of one call.")
            lengths[axis] = length
    return lengths


def _size_of(lengths: dict[str, int], signature: Signature, is_grid: bool) -> Size:
    batch = lengths.get("batch", 1)
    if "height" not in lengths or "width" not in lengths:
        return Size(lengths.get("tokens", 1), (1, 1) if is_grid else None, batch)
    height, pixels_below = divmod(lengths["height"], signature.patch_size)
    width, pixels_beside = divmod(lengths["width"], signature.patch_size)
    return Size(height * width, (height, width), batch, remainder=(pixels_below, pixels_beside))


def _require_fit(examples: Examples, info: TensorInfo, array: np.ndarray) -> None:
    """Raise RequestError unless the array has a shape and a kind of number that the input takes."""
    fits = len(info.shape) == array.ndim and all(
        fixed in (None, length) for fixed, length in zip(info.shape, array.shape, strict=True)
    )
    if not fits:
        shape = ", ".join("any" if fixed is None else str(fixed) for fixed in info.shape)
        raise examples.refusal(
            f"{info.name} is {list(array.shape)}, and the file takes [{shape}].", "Give that shape."
        )

    holds_floats = array.dtype.kind == "f"
    takes_floats = info.dtype.kind not in "iub"
    if info.role != Role.MASK and holds_floats != takes_floats:
        raise examples.refusal(
            f"{info.name} is {array.dtype}, and the file takes {info.dtype}.", "Convert it."
        )
