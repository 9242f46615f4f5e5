"""A user's example inputs as a scenario for a file."""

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
    """Raises RequestError if the file does not take them."""
    if examples is None:
        return None
    # The model is given content, a mask and positions. What else the file takes must follow from those.
    taken = signature.having(*CONTENT, Role.MASK, Role.POSITIONS)
    taken = taken if has_model else [info for info in signature.inputs if info.role != Role.PAST]
    infos = {name: info for info in taken for name in (info.model_name, info.name) if name}
    for name, array in examples.arrays.items():
        if name not in infos:
            names = ", ".join(info.name for info in taken)
            raise examples.refusal(f"{brief(name)} is none of the inputs that can be given.", f"Use {names}.")
        _require_fit(examples, infos[name], array, signature)
    given = {infos[name]: array for name, array in examples.arrays.items()}
    for info in (each for each in signature.having(*CONTENT) if each not in given):
        raise examples.refusal(f"It lacks {info.name}.", "Add it.")
    lengths: dict[str, int] = {}
    for info, array in given.items():
        for axis, length in zip(() if info.is_described else info.axes, array.shape, strict=False):
            axis = "tokens" if axis == "total" and not signature.decodes else axis
            if axis in ("batch", "tokens", "height", "width") and lengths.setdefault(axis, length) != length:
                raise examples.refusal(f"Its arrays disagree on the {axis}.", "Save those of one call.")
    size = Size(lengths.get("tokens", 1), (1, 1) if grid else None, lengths.get("batch", 1))
    if "height" in lengths:
        (height, below), (width, beside) = (
            divmod(lengths[axis], signature.patch_size) for axis in ("height", "width")
        )
        size = Size(height * width, (height, width), size.batch, remainder=(below, beside))
    by_role = {
        info.role: array for info, array in given.items() if info.axes[:1] == ("batch",) and array.ndim == 2
    }
    mask = by_role.get(Role.MASK)
    positions = by_role.get(Role.POSITIONS)
    if mask is not None and mask.shape[1] != size.tokens:
        raise examples.refusal("Its mask is not as long as its tokens.", "Give a prompt, with no past.")
    if has_model and (other := [info for info in given if info.role not in (*CONTENT, *by_role)]):
        raise examples.refusal(f"{other[0].name} has a form that the model is not given.", "Leave it out.")
    step = Step(
        size,
        None if positions is None else np.tile(positions.astype(np.int64), (3, 1, 1)),
        mask=None if mask is None else mask.astype(bool),
        given={
            info.name: array
            for info, array in given.items()
            if info.role not in by_role or info.role in CONTENT
        },
    )
    return Scenario(examples.label, (step,), asked=True, suspect=OTHER_VALUES)


def _require_fit(examples: Examples, info: TensorInfo, array: np.ndarray, signature: Signature) -> None:
    fits = len(info.shape) == array.ndim and all(
        a in (None, b) for a, b in zip(info.shape, array.shape, strict=True)
    )
    if not fits:
        shape = ", ".join("any" if each is None else str(each) for each in info.shape)
        raise examples.refusal(
            f"{info.name} is {list(array.shape)}, and the file takes [{shape}].", "Give that shape."
        )
    if info.role != Role.MASK and (array.dtype.kind == "f") != (info.dtype.kind not in "iub"):
        raise examples.refusal(
            f"{info.name} is {array.dtype}, and the file takes {info.dtype}.", "Convert it."
        )
