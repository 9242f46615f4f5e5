"""Explains why an export failed, and at which line of the model."""

import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import FrameType

import onnx_ir as ir

from rope_export.backbones.spellings.mending import FIXES_A_SIZE, Line, Spellings, is_models_code
from rope_export.core.errors import root_cause
from rope_export.core.sizes import Size
from rope_export.verdict import codes
from rope_export.verdict.findings import STACK_TRACE, Finding, finding

# The exporter appends this advice to its own first sentences.
ADVICE = re.compile(
    r" (Caused by:|For more information|For extended logs|consider using data-dependent|Failure message).*"
)
LACKING = re.compile(r"No ONNX function found for <OpOverload\(op='(?:aten|prims)\.(\w+)")
# The exporter says so in these words when a line turns a dynamic size into a constant.
SIZE_WAS_FIXED = re.compile("static shape|specialized it to be a constant")
FIXED_SIZE_MESSAGE = "It fixes a size at that of the trace. Write it with tensors."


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
    return finding(
        codes.EXPORT_FAILED, f"{_place(lines[-1])}, does not export: `{_code(lines[-1])}`. {message}"
    )


def node_lines(model: ir.Model) -> dict[str, Line]:
    """Return the model's line that made each node, by the node's name, as the exporter has recorded it."""
    lines = {}
    for node in model.graph:
        for line in _lines_in(node.metadata_props.get(STACK_TRACE, "")):
            lines[str(node.name)] = line
    return lines


def with_models_line(found: Finding, spellings: Spellings, branches: Mapping[Size, Line]) -> Finding:
    """Add to a finding on an exported graph the line of the model that is most likely behind it.

    Args:
        found: The finding.
        spellings: The record of the model's code that the trace kept.
        branches: The line at which the model branches, for each size at which it leaves its trace.
    """
    words = [found.node or "", *re.findall(r"\w+", found.message)]
    node_line = next(filter(None, map(spellings.node_lines.get, words)), None)
    branch_line = next((line for size, line in branches.items() if str(size) in found.message), None)
    causes = (
        (branch_line, "branches on a size"),
        (spellings.lines.get(FIXES_A_SIZE), "fixes a size at that of the trace"),
        (node_line, "made that node"),
    )
    for line, deed in causes:
        if line:
            message = f"{found.message.rstrip('.')}. {_place(line)}, {deed}: `{_code(line)}`."
            return replace(found, message=message, location=f"{line[0]}:{line[1]}")
    return found


def _place(line: Line) -> str:
    return f"{Path(line[0]).name}, line {line[1]}"


def _code(line: Line) -> str | None:
    return traceback.FrameSummary(*line, "").line


def _first_call(operator: str, spellings: Spellings) -> Line | None:
    """Return the file and line at which the model first called an operator."""
    for name, line in spellings.lines.items():
        # torch.special.erf goes by special_erf, and its primitive by erf.
        if f"_{name}".endswith(f"_{operator}"):
            return line
    return None


def _models_lines(error: BaseException | None) -> Iterator[Line]:
    """Yield the files and lines of the model that an error and its causes went through, outermost first.

    A trace fails in the model's frames. A translation to ONNX fails at a node that names them.
    """
    while error is not None:
        for frame, number in traceback.walk_tb(error.__traceback__):
            if is_models_code(frame):
                yield frame.f_code.co_filename, number
            yield from _lines_of_node(frame)
        error = error.__cause__


def _lines_of_node(frame: FrameType) -> Iterator[Line]:
    """Yield the model's lines that made the graph node in a frame's variable `node`, if it has one.

    The exporter's own frames hold the node that they translate under that name.
    """
    metadata = getattr(frame.f_locals.get("node"), "meta", {})
    yield from _lines_in(metadata.get("stack_trace") or "")


def _lines_in(stack_trace: str) -> Iterator[Line]:
    """Yield the model's lines in a stack that is given as text, outermost first."""
    for file, line in re.findall(r'File "([^"]+)", line (\d+)', stack_trace):
        # This trace is text with no frames, so only the path can tell the model's code from a library's.
        if _is_models_file(file):
            yield file, int(line)


@cache
def _is_models_file(file: str) -> bool:
    return {"torch", "rope_export"}.isdisjoint(Path(file).parts) and Path(file).is_file()
