"""What every later step takes for granted about a file that parses. A fault raises DamagedError."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from rope_export.core.errors import brief
from rope_export.onnx_files.nodes import all_nodes, subgraphs
from rope_export.verdict.findings import node_name

MAX_OPSET = 2**15
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


class DamagedError(Exception):
    pass


def require_sound(model: ir.Model) -> None:
    functions = list(model.functions.values())
    _require_text([model.producer_name, model.producer_version, model.domain, model.doc_string])
    _require_text(text for function in functions for text in function.identifier())
    _require_text(text for pair in model.metadata_props.items() for text in pair)
    for imports in (model.opset_imports, *(function.opset_imports for function in functions)):
        _require_text(imports)
        if not all(0 < version < MAX_OPSET for version in imports.values()):
            raise DamagedError(f"Its opsets are {brief(imports)}.")
    for graph in (model.graph, *(function.graph for function in functions)):
        _require_graph(graph, set())
    for node in all_nodes(model):
        _require_node(node, model)


def _require_text(texts: Iterable[object]) -> None:
    """protobuf gives bytes in the place of text that does not decode."""
    for text in texts:
        if isinstance(text, bytes):
            raise DamagedError(f"The name or text {brief(text)} is not UTF-8.")


def _require_graph(graph: ir.Graph, outer: set[ir.Value]) -> None:
    own = {*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)}
    known = own | outer
    _require_text([graph.name, graph.doc_string])
    for value in own:
        _require_text([value.name, value.doc_string, *(getattr(d, "value", d) for d in value.shape or ())])
        if value.const_value is not None:
            _require_tensor(value.const_value)
    for value in (each for each in (*graph.inputs, *graph.outputs) if each.dtype == ir.DataType.UNDEFINED):
        raise DamagedError(f"{brief(value.name)} has an undefined type.")
    names = [value.name for value in graph.inputs]
    if not all(names) or len(set(names)) < len(names):
        raise DamagedError("An input has no name of its own.")
    for value in (*graph.outputs, *(value for node in graph for value in node.inputs if value)):
        if value not in known or not value.name:
            raise DamagedError(f"Nothing gives the value {brief(value.name)}.")
    for body in (body for node in graph for body in subgraphs(node)):
        _require_graph(body, known)


def _require_tensor(tensor: ir.TensorProtocol) -> None:
    name = brief(tensor.name)
    shape = tensor.shape.numpy()
    _require_text([tensor.name, getattr(tensor, "location", None)])
    try:
        is_typed = tensor.dtype != ir.DataType.UNDEFINED
    except ValueError:
        is_typed = False
    if not is_typed:
        raise DamagedError(f"The tensor {name} has an undefined type.")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
        raise DamagedError(f"The tensor {name} has the shape {brief(list(shape))}.")
    try:
        if not isinstance(tensor, ir.ExternalTensor):
            tensor.numpy()
    except (ValueError, TypeError, AssertionError) as error:
        raise DamagedError(f"The data of the tensor {name} does not fill its shape.") from error


class _Schema(NamedTuple):
    """onnx builds these lists anew each time that they are read."""

    least_inputs: int
    most_inputs: int
    most_outputs: int
    optional_inputs: list[bool]
    attribute_types: dict[str, str]
    required_attributes: list[str]


@cache
def _schema(op_type: str, opset: int) -> _Schema | None:
    if not onnx.defs.has(op_type, opset):
        return None
    own = onnx.defs.get_schema(op_type, opset)
    optional = [
        formal_parameter.option == OpSchema.FormalParameterOption.Optional for formal_parameter in own.inputs
    ]
    types = {
        name: str(attribute.type).removeprefix("AttrType.") for name, attribute in own.attributes.items()
    }
    required = [name for name, attribute in own.attributes.items() if attribute.required]
    return _Schema(own.min_input, own.max_input, own.max_output, optional, types, required)


def _require_node(node: ir.Node, model: ir.Model) -> None:
    # Read once: a node's own mapping is slow.
    attributes = dict(node.attributes.items()) if node.attributes else {}
    notes = node.metadata_props
    _require_text(
        [node.name, node.op_type, node.domain, node.doc_string, *attributes, *notes, *notes.values()]
    )
    for attribute in attributes.values():
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
            _require_tensor(attribute.value)
    for fault in _node_faults(node, attributes, model):
        raise DamagedError(f"The {node.op_type} node {brief(node_name(node))} {fault}.")


def _node_faults(node: ir.Node, attributes: dict[str, ir.Attr], model: ir.Model) -> Iterator[str]:
    if not node.outputs:
        yield "has no output"
    if any(each.type == ir.AttributeType.UNDEFINED for each in attributes.values()):
        yield "has an attribute of an undefined type"
    function = model.functions.get(node.op_identifier()) if model.functions else None
    if function is not None and (
        len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs)
    ):
        yield "does not fit its function"
    if node.domain or (schema := _schema(node.op_type, model.opset_imports[""])) is None:
        return
    if len(node.inputs) > schema.most_inputs or len(node.outputs) > schema.most_outputs:
        yield "has too many inputs or outputs"
    # The last formal input may stand for any number of them, and is then not optional.
    lacks_one = None in node.inputs and not all(
        any(schema.optional_inputs[at : at + 1]) for at, value in enumerate(node.inputs) if value is None
    )
    if len(node.inputs) < schema.least_inputs or lacks_one:
        yield "has too few inputs"
    for name in schema.required_attributes:
        if name not in attributes:
            yield f"lacks its attribute {name}"
    for name, attribute in attributes.items():
        if schema.attribute_types.get(name, attribute.type.name) != attribute.type.name:
            yield f"has another type for its attribute {name}"
        elif (
            name in TYPE_ATTRIBUTES
            and type(attribute.value) is int
            and attribute.value not in list(ir.DataType)
        ):
            yield "names an undefined type"
    if node.op_type == "If" and any(len(body.outputs) != len(node.outputs) for body in subgraphs(node)):
        yield "has other outputs than its branches"
    if node.op_type == "Constant" and [name in schema.attribute_types for name in attributes] != [True]:
        yield "has no one value"
