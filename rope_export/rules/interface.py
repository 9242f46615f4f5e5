"""Rules on a graph's inputs, outputs and opset, against what was asked for."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from rope_export.core.dtypes import Interface
from rope_export.onnx_files.nodes import fed_inputs, read_by
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding


def unused_input_findings(model: ir.Model) -> Iterator[Finding]:
    """Yield a finding for each input that no output depends on."""
    needed = set(model.graph.outputs)
    for node in reversed(model.graph):
        if needed.intersection(node.outputs):
            needed.update(read_by(node))
    for value in fed_inputs(model):
        if value not in needed:
            yield finding(codes.DROPPED_INPUT, f"No output depends on the input {value.name}.")


def input_findings(model: ir.Model, inputs: Interface) -> Iterator[Finding]:
    return _side_findings("input", fed_inputs(model), inputs)


def interface_findings(model: ir.Model, inputs: Interface, outputs: Interface) -> Iterator[Finding]:
    """Yield a finding for each input or output that is missing, extra, or of another type or shape."""
    yield from input_findings(model, inputs)
    yield from _side_findings("output", model.graph.outputs, outputs)


def _side_findings(side: str, values: Iterable[ir.Value], wanted: Interface) -> Iterator[Finding]:
    """Compare the graph's inputs or outputs with the wanted ones. `side` is "input" or "output"."""
    by_name = {str(value.name): value for value in values}
    for name in sorted(by_name.keys() - wanted.keys()):
        yield finding(codes.INTERFACE, f"The graph has an {side} {name} that was not asked for.")

    for name, (dtype, dims) in wanted.items():
        value = by_name.get(name)
        if value is None:
            code = codes.DROPPED_INPUT if side == "input" else codes.INTERFACE
            yield finding(code, f"The graph has no {side} {name}.")
        elif value.dtype != ir.DataType.from_numpy(dtype):
            yield finding(codes.INTERFACE, f"The {side} {name} is {value.dtype}, not {dtype}.")
        elif value.shape is None or len(value.shape) != len(dims):
            yield finding(codes.INTERFACE, f"The {side} {name} has shape {value.shape}, not {list(dims)}.")
        else:
            yield from _axis_findings(name, value.shape, dims)


def _axis_findings(name: str, shape: ir.Shape, dims: Iterable[int | str]) -> Iterator[Finding]:
    """Compare a shape with the wanted one, in which a string names a dynamic axis."""
    for axis, (actual, asked) in enumerate(zip(shape, dims, strict=True)):
        if isinstance(asked, str) and isinstance(actual, int):
            yield finding(codes.STATIC_AXIS, f"Axis {axis} ({asked}) of {name} is fixed at {actual}.")
        elif isinstance(asked, int) and actual != asked:
            yield finding(codes.INTERFACE, f"Axis {axis} of {name} is {actual}, not {asked}.")


def opset_findings(model: ir.Model, asked: int) -> Iterator[Finding]:
    written = model.opset_imports.get("")
    if written != asked:
        yield finding(codes.OPSET, f"The graph has opset {written}, not {asked}.")
