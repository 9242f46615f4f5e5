"""Finds a file's tokens from what reaches attention, where its input is a waveform, frames or codes."""

import bisect
import math
from dataclasses import replace
from typing import Any

from rope_export.core.errors import RequestError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.sites import Detection
from rope_export.onnx_files.interface.signature import CONTENT, Role, TensorInfo
from rope_export.runtimes.weightless.shapes import ShapeError

# An input of this length is long enough for any convolution, and the longest hop is shorter than the second.
LONG_INPUT = 2**18
LONGEST_HOP = 2**14


def token_axis_changes(found: Detection) -> dict[str, Any]:
    """Return the fields of the signature that must change so that a step's tokens are attention's."""
    signature = found.evaluator.feeder.signature
    inputs = signature.having(*CONTENT)
    is_plain = all(
        info.role == Role.EMBEDDINGS or (info.role == Role.IDS and len(info.axes) < 3) for info in inputs
    )
    if is_plain or signature.two_dimensional or signature.decodes:
        return {}
    if not found.attentions or any(info.is_described for info in inputs):
        return {}
    try:
        if follows_other_axis(found):
            return {"inputs": tuple(map(_with_axes_exchanged, signature.inputs))}
        return {} if signature.fixed("tokens") else _shortening(found)
    except (RunError, RequestError):  # The layers then meet the same error, and report it.
        return {}


def _elements_of_q(found: Detection, length: int, other_axes: int = 1) -> int:
    size = found.evaluator.feeder.signature.fitted(Size(length))
    evaluation = found.evaluator.at(Step(size, other_axes=other_axes))
    return math.prod(evaluation.shape(found.attentions[0].queries[0]))


def follows_other_axis(found: Detection) -> bool:
    """Tell whether attention grows with an axis whose role is not known, which the scenarios keep at 1."""
    if not found.evaluator.feeder.signature.has_other_axes:
        return False
    try:
        return _elements_of_q(found, 1, 2 * LONG_INPUT) > _elements_of_q(found, 1, LONG_INPUT)
    except ShapeError:  # The file takes no other length there.
        return False


def _with_axes_exchanged(info: TensorInfo) -> TensorInfo:
    if (
        info.role not in CONTENT
        or "tokens" not in info.axes
        or ("", None) not in zip(info.axes, info.shape, strict=True)
    ):
        return info
    axes = ["" if axis == "tokens" else axis for axis in info.axes]
    axes[max(at for at, axis in enumerate(info.axes) if not axis and info.shape[at] is None)] = "tokens"
    return replace(info, axes=tuple(axes))


def _shortening(found: Detection) -> dict[str, Any]:
    def next_token(start: int) -> int:
        """Return the shortest input that gives more tokens than `start` does."""
        lengths = range(start + 1, start + LONGEST_HOP)
        elements = _elements_of_q(found, start)
        if _elements_of_q(found, start + 1) > elements:
            return start + 1
        return (
            start + 1 + bisect.bisect_right(lengths, elements, key=lambda each: _elements_of_q(found, each))
        )

    first = next_token(LONG_INPUT)
    second = next_token(first)
    per_token = _elements_of_q(found, second) - _elements_of_q(found, first)
    if per_token <= 0:
        return {}
    hop = second - first
    tokens = _elements_of_q(found, first) // per_token
    # The longest input that gives one token suits padded convolutions too.
    one_token = second - 1 - hop * (tokens - 1)
    return {"first_samples": one_token, "samples_per_token": hop} if one_token > 1 else {}
