"""Explains why an export failed, and at which line of the model."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from rope_export.backbones.spellings.mending import FIXES_A_SIZE, Spellings, is_models_code
from rope_export.core.errors import root_cause
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding

# The exporter appends this advice to its own first sentences.
ADVICE = re.compile(
    r" (Caused by:|For more information|For extended logs|consider using data-dependent|Failure message).*"
)
LACKING = re.compile(r"No ONNX function found for <OpOverload\(op='(?:aten|prims)\.(\w+)")
# The exporter says so in these words when a line turns a dynamic size into a constant.
SIZE_WAS_FIXED = re.compile("static shape|specialized it to be a constant")
FIXED_SIZE_MESSAGE = (
    "It fixes a size at that of the trace. Write it with tensors, or give --grid or --length."
)


def export_finding(error: BaseException, spellings: Spellings) -> Finding:
    """Turn the exporter's error into a finding that quotes the model's line, if that can be found.

    `spellings` is the record of the model's code that the failed trace kept. It knows lines that the error
    does not name.
    """
    message = ADVICE.sub("", root_cause(error))
    lines = list(_models_lines(error))

    fixing_line = spellings.lines.get(FIXES_A_SIZE)
    if fixing_line and SIZE_WAS_FIXED.search(message):
        message = FIXED_SIZE_MESSAGE
        lines = [fixing_line]

    if lacking := LACKING.search(message):
        operator = lacking[1]
        # The error's own lines are too vague here: they name only `forward`, and nothing under no_grad.
        if calling_line := _first_call(operator, spellings):
            message = f"The exporter has no ONNX form of {operator}."
            lines = [calling_line]

    if not lines:
        return finding(codes.EXPORT_FAILED, message)
    # The innermost line is the closest to the cause.
    file, number = lines[-1]
    code = traceback.FrameSummary(file, number, "").line
    return finding(
        codes.EXPORT_FAILED, f"{Path(file).name}, line {number}, does not export: `{code}`. {message}"
    )


def _first_call(operator: str, spellings: Spellings) -> tuple[str, int] | None:
    """Return the file and line at which the model first called an operator."""
    for name, line in spellings.lines.items():
        # torch.special.erf goes by special_erf, and its primitive by erf.
        if f"_{name}".endswith(f"_{operator}"):
            return line
    return None


def _models_lines(error: BaseException | None) -> Iterator[tuple[str, int]]:
    """Yield the files and lines of the model that an error and its causes went through, outermost first.

    A trace fails in the model's frames. A translation to ONNX fails at a node that names them.
    """
    while error is not None:
        for frame, number in traceback.walk_tb(error.__traceback__):
            if is_models_code(frame):
                yield frame.f_code.co_filename, number
            yield from _lines_of_node(frame)
        error = error.__cause__


def _lines_of_node(frame: FrameType) -> Iterator[tuple[str, int]]:
    """Yield the model's lines that made the graph node in a frame's variable `node`, if it has one.

    The exporter's own frames hold the node that they translate under that name.
    """
    metadata = getattr(frame.f_locals.get("node"), "meta", {})
    stack_trace = metadata.get("stack_trace") or ""
    for file, line in re.findall(r'File "([^"]+)", line (\d+)', stack_trace):
        # This trace is text with no frames, so only the path can tell the model's code from a library's.
        if {"torch", "rope_export"}.isdisjoint(Path(file).parts) and Path(file).is_file():
            yield file, int(line)
