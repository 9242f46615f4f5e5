"""Rules on a graph's inputs, outputs and opset, against what was asked for."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from rope_export.core.dtypes import Interface
from rope_export.onnx_files.nodes import fed_inputs, read_by
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding


def unused_input_findings(model: ir.Model) -> Iterator[Finding]:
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
    yield from input_findings(model, inputs)
    yield from _side_findings("output", model.graph.outputs, outputs)


def _side_findings(role: str, values: Iterable[ir.Value], wanted: Interface) -> Iterator[Finding]:
    present = {str(value.name): value for value in values}
    for name in sorted(present.keys() - wanted.keys()):
        yield finding(codes.INTERFACE, f"The graph has an {role} {name} that was not asked for.")
    for name, (dtype, dims) in wanted.items():
        value = present.get(name)
        if value is None:
            code = codes.DROPPED_INPUT if role == "input" else codes.INTERFACE
            yield finding(code, f"The graph has no {role} {name}.")
        elif value.dtype != ir.DataType.from_numpy(dtype):
            yield finding(codes.INTERFACE, f"The {role} {name} is {value.dtype}, not {dtype}.")
        elif value.shape is None or len(value.shape) != len(dims):
            yield finding(codes.INTERFACE, f"The {role} {name} has shape {value.shape}, not {list(dims)}.")
        else:
            for axis, (actual, asked) in enumerate(zip(value.shape, dims, strict=True)):
                if isinstance(asked, str) and isinstance(actual, int):
                    yield finding(codes.STATIC_AXIS, f"Axis {axis} ({asked}) of {name} is fixed at {actual}.")
                elif isinstance(asked, int) and actual != asked:
                    yield finding(codes.INTERFACE, f"Axis {axis} of {name} is {actual}, not {asked}.")


def opset_findings(model: ir.Model, asked: int) -> Iterator[Finding]:
    if (written := model.opset_imports.get("")) != asked:
        yield finding(codes.OPSET, f"The graph has opset {written}, not {asked}.")
