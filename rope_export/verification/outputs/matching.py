"""Finds which of a model's outputs each output of a file stands for: by name, by position, or by shape."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.onnx_files.interface.signature import Role, TensorInfo


@dataclass(frozen=True)
class Match:
    """The model's counterpart of one of the file's outputs."""

    model_name: str
    # Whether the file returns only the last token's values, with or without an axis for it.
    last_token: bool = False

    def values_in(self, outputs: Arrays, rank: int) -> np.ndarray:
        """Pick the counterpart from the model's outputs, for a file's output of this rank."""
        values = outputs[self.model_name]
        if not self.last_token:
            return values
        return values[:, -1:] if rank == values.ndim else values[:, -1]


def match_outputs(infos: list[TensorInfo], file_outputs: Arrays, model_outputs: Arrays) -> dict[str, Match]:
    """Return the counterpart of each of the file's outputs. Those that match nothing are left out.

    Args:
        infos: The file's outputs that need a counterpart, in the file's order.
        file_outputs: What the file returned at one step.
        model_outputs: What the model returned at that step.
    """
    counterparts = _counterparts_by_name(infos, model_outputs)
    unnamed = [info.name for info in infos if counterparts[info.name] is None and info.role == Role.OUTPUT]

    if len(unnamed) > 1:
        by_position = dict(zip((info.name for info in infos), model_outputs, strict=False))
        for name in unnamed:
            candidate = by_position.get(name)
            if candidate is None or candidate in counterparts.values():
                continue
            if _fits(file_outputs[name], model_outputs, candidate):
                counterparts[name] = candidate

    for name in unnamed:
        if counterparts[name] is None:
            counterparts[name] = _nearest_fitting(file_outputs[name], model_outputs, counterparts.values())

    matches = {}
    for info in infos:
        model_name = counterparts[info.name]
        if model_name is not None:
            last_token = "logits" in model_name and _is_last_token(
                info, file_outputs[info.name], model_outputs[model_name]
            )
            matches[info.name] = Match(model_name, last_token)
    return matches


def _counterparts_by_name(infos: list[TensorInfo], model_outputs: Arrays) -> dict[str, str | None]:
    """Return for each output the model's of the same name, or else that of another spelling, or None."""
    by_spelling = {_plain_spelling(name): name for name in model_outputs}
    counterparts: dict[str, str | None] = {}
    for info in infos:
        if info.name in model_outputs:
            counterparts[info.name] = info.name
        else:
            counterparts[info.name] = by_spelling.get(_plain_spelling(info.name.removeprefix("output.")))
    return counterparts


def _nearest_fitting(actual: np.ndarray, model_outputs: Arrays, taken: Collection[str | None]) -> str | None:
    """Return the name of the model's free output that has a fitting shape and the nearest values."""
    # An inner layer's states never stand in for a result, or a file that lacks a layer would pass.
    free = [name for name in model_outputs if name not in taken and not name.startswith("hidden_states.")]
    fitting = [name for name in free if _fits(actual, model_outputs, name)]
    return min(fitting, key=lambda name: _distance(actual, model_outputs[name]), default=None)


def result_names(model_outputs: Arrays) -> list[str]:
    """Return the outputs that are the model's results. Those of the model under a head are not."""
    if "logits" in model_outputs:
        return ["logits"]
    return [name for name in model_outputs if not name.startswith(("hidden_states.", "attentions."))]


def _plain_spelling(name: str) -> str:
    return re.sub(r"[\W_]+", ".", name.lower())


def _fits(actual: np.ndarray, model_outputs: Arrays, name: str) -> bool:
    """Tell whether `actual` has the shape and the kind of numbers of the model's output of this name."""
    values = model_outputs[name]
    if "logits" in name and values.ndim == 3:
        return actual.shape in (values.shape, values[:, -1:].shape, values[:, -1].shape)
    return actual.shape == values.shape and (actual.dtype.kind in "iub") == (values.dtype.kind in "iub")


def _distance(actual: np.ndarray, values: np.ndarray) -> float:
    """Return the largest difference in the last row, which an output of the last token alone has too."""
    last_row = actual.astype(np.float64).reshape(-1)[-values.shape[-1] :] if values.ndim else actual
    model_row = values.reshape(-1)[-last_row.size :]
    largest = np.abs(last_row - model_row).max(initial=0)
    return float(np.nan_to_num(largest, nan=np.inf))


def _is_last_token(info: TensorInfo, actual: np.ndarray, values: np.ndarray) -> bool:
    """Tell whether the file returns one token's logits, where the model's `values` have every token's."""
    if values.ndim != 3:
        return False
    return actual.ndim == 2 or info.shape[1:2] == (1,) or (actual.shape[1:2] == (1,) and values.shape[1] > 1)
