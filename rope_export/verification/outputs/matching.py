"""Which of a model's outputs each output of a file stands for: by name, by position, or by shape."""

import re
from dataclasses import dataclass

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.onnx_files.interface.signature import Role, TensorInfo


@dataclass(frozen=True)
class Match:
    model_name: str
    # The file returns only the last token's, with or without an axis for it.
    last_token: bool = False

    def of(self, outputs: Arrays, rank: int) -> np.ndarray:
        values = outputs[self.model_name]
        if not self.last_token:
            return values
        return values[:, -1:] if rank == values.ndim else values[:, -1]


def match_outputs(infos: list[TensorInfo], actual: Arrays, model: Arrays) -> dict[str, Match]:
    """Those that match nothing are left out."""
    by_spelling = {_spelling(name): name for name in model}
    names = {info.name: by_spelling.get(_spelling(info.name.removeprefix("output."))) for info in infos}
    names |= {name: name for name in names if name in model}
    unnamed = [info.name for info in infos if names[info.name] is None and info.role == Role.OUTPUT]
    in_order = dict(zip((info.name for info in infos), model, strict=False))
    if len(unnamed) > 1:
        for name in unnamed:
            if (
                name in in_order
                and in_order[name] not in names.values()
                and _fits(actual[name], model, in_order[name])
            ):
                names[name] = in_order[name]
    for name in (name for name in unnamed if names[name] is None):
        # An inner layer's states never stand in for a result, or a file that lacks a layer would pass.
        free = [
            each for each in model if each not in names.values() and not each.startswith("hidden_states.")
        ]
        fitting = [each for each in free if _fits(actual[name], model, each)]
        names[name] = min(fitting, key=lambda each: _distance(actual[name], model[each]), default=None)
    return {
        info.name: Match(
            theirs, "logits" in theirs and _is_last_token(info, actual[info.name], model[theirs])
        )
        for info in infos
        if (theirs := names[info.name]) is not None
    }


def result_names(model: Arrays) -> list[str]:
    """Return the outputs that are the model's results. Those of the model under a head are not."""
    if "logits" in model:
        return ["logits"]
    return [name for name in model if not name.startswith(("hidden_states.", "attentions."))]


def _spelling(name: str) -> str:
    return re.sub(r"[\W_]+", ".", name.lower())


def _fits(actual: np.ndarray, model: Arrays, name: str) -> bool:
    values = model[name]
    if "logits" in name and values.ndim == 3:
        return actual.shape in (values.shape, values[:, -1:].shape, values[:, -1].shape)
    return actual.shape == values.shape and (actual.dtype.kind in "iub") == (values.dtype.kind in "iub")


def _distance(actual: np.ndarray, values: np.ndarray) -> float:
    last = actual.astype(np.float64).reshape(-1)[-values.shape[-1] :] if values.ndim else actual
    return float(np.nan_to_num(np.abs(last - values.reshape(-1)[-last.size :]).max(initial=0), nan=np.inf))


def _is_last_token(info: TensorInfo, actual: np.ndarray, values: np.ndarray) -> bool:
    if values.ndim != 3:
        return False
    return actual.ndim == 2 or info.shape[1:2] == (1,) or (actual.shape[1:2] == (1,) and values.shape[1] > 1)
