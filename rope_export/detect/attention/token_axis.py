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

# An input of this length is long enough for any convolution.
LONG_INPUT = 2**18
# A hop is the number of input samples for each token. Every model's is shorter than this.
LONGEST_HOP = 2**14


def token_axis_changes(detection: Detection) -> dict[str, Any]:
    """Return the fields of the signature that must change so that a step's tokens are attention's."""
    signature = detection.evaluator.feeder.signature
    inputs = signature.having(*CONTENT)
    is_plain = all(
        info.role == Role.EMBEDDINGS or (info.role == Role.IDS and len(info.axes) < 3) for info in inputs
    )
    if is_plain or signature.two_dimensional or signature.decodes:
        return {}
    if not detection.attentions or any(info.is_described for info in inputs):
        return {}

    try:
        if follows_other_axis(detection):
            return {"inputs": tuple(map(_with_axes_exchanged, signature.inputs))}
        return {} if signature.fixed("tokens") else _shortening(detection)
    except (RunError, RequestError):  # The layers then meet the same error, and report it.
        return {}


def _elements_of_q(detection: Detection, length: int, other_axes: int = 1) -> int:
    size = detection.evaluator.feeder.signature.fitted(Size(length))
    evaluation = detection.evaluator.at(Step(size, other_axes=other_axes))
    return math.prod(evaluation.shape(detection.attentions[0].queries[0]))


def follows_other_axis(detection: Detection) -> bool:
    """Tell whether attention grows with an axis whose role is not known, which the scenarios keep at 1."""
    if not detection.evaluator.feeder.signature.has_other_axes:
        return False
    try:
        return _elements_of_q(detection, 1, 2 * LONG_INPUT) > _elements_of_q(detection, 1, LONG_INPUT)
    except ShapeError:  # The file takes no other length there.
        return False


def _with_axes_exchanged(info: TensorInfo) -> TensorInfo:
    """Return a content input with its last dynamic axis of unknown role as the token axis."""
    if info.role not in CONTENT or "tokens" not in info.axes:
        return info
    lengths = zip(info.axes, info.shape, strict=True)
    candidates = [index for index, (axis, length) in enumerate(lengths) if axis == "" and length is None]
    if not candidates:
        return info

    axes = ["" if axis == "tokens" else axis for axis in info.axes]
    axes[candidates[-1]] = "tokens"
    return replace(info, axes=tuple(axes))


def _next_token_at(detection: Detection, start: int) -> int:
    """Return the length of the shortest input that gives more tokens than one of length `start`."""
    elements = _elements_of_q(detection, start)
    if _elements_of_q(detection, start + 1) > elements:
        return start + 1
    lengths = range(start + 1, start + LONGEST_HOP)
    unchanged = bisect.bisect_right(lengths, elements, key=lambda length: _elements_of_q(detection, length))
    return start + 1 + unchanged


def _shortening(detection: Detection) -> dict[str, Any]:
    """Return the fields of the signature that say how many input samples make a token, if several do."""
    first = _next_token_at(detection, LONG_INPUT)
    second = _next_token_at(detection, first)
    elements_per_token = _elements_of_q(detection, second) - _elements_of_q(detection, first)
    if elements_per_token <= 0:
        return {}

    hop = second - first
    tokens = _elements_of_q(detection, first) // elements_per_token
    # The longest input that gives one token suits padded convolutions too.
    one_token = second - 1 - hop * (tokens - 1)
    return {"first_samples": one_token, "samples_per_token": hop} if one_token > 1 else {}
