"""Why an export failed, and at which line of the model."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from rope_export.backbones.spellings.mending import FIXES_A_SIZE, Spellings, is_models_code
from rope_export.core.errors import root_cause
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding

# What the exporter appends to its own first sentences.
ADVICE = re.compile(
    r" (Caused by:|For more information|For extended logs|consider using data-dependent|Failure message).*"
)
LACKING = re.compile(r"No ONNX function found for <OpOverload\(op='(?:aten|prims)\.(\w+)")
BAKED = "It fixes a size at that of the trace. Write it with tensors, or give --grid or --length."


def export_finding(error: BaseException, spellings: Spellings) -> Finding:
    message = ADVICE.sub("", root_cause(error))
    lines = list(_models_lines(error))
    if re.search("static shape|specialized it to be a constant", message) and (
        line := spellings.lines.get(FIXES_A_SIZE)
    ):
        message = BAKED
        lines = [line]
    # A node remembers only the frames of `forward`, and none at all under no_grad.
    if (lacking := LACKING.search(message)) and (line := _first_call(lacking[1], spellings)):
        message = f"The exporter has no ONNX form of {lacking[1]}."
        lines = [line]
    if not lines:
        return finding(codes.EXPORT_FAILED, message)
    file, number = lines[-1]
    code = traceback.FrameSummary(file, number, "").line
    return finding(
        codes.EXPORT_FAILED, f"{Path(file).name}, line {number}, does not export: `{code}`. {message}"
    )


def _first_call(operator: str, spellings: Spellings) -> tuple[str, int] | None:
    """torch.special.erf goes by special_erf, and its primitive by erf."""
    return next((line for name, line in spellings.lines.items() if f"_{name}".endswith(f"_{operator}")), None)


def _models_lines(error: BaseException | None) -> Iterator[tuple[str, int]]:
    """Outermost first. A trace fails in the model's frames; a translation, at a node that names them."""
    while error is not None:
        for frame, number in traceback.walk_tb(error.__traceback__):
            if is_models_code(frame):
                yield frame.f_code.co_filename, number
            stack = getattr(frame.f_locals.get("node"), "meta", {}).get("stack_trace") or ""
            places = re.findall(r'File "([^"]+)", line (\d+)', stack)
            yield from (
                (file, int(line))
                for file, line in places
                if not {"torch", "rope_export"} & set(Path(file).parts) and Path(file).is_file()
            )
        error = error.__cause__
