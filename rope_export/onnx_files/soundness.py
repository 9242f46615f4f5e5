"""Checks what every later step takes for granted about a file that parses. A fault raises DamagedError."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from rope_export.core.errors import brief
from rope_export.onnx_files.nodes import all_nodes, subgraphs
from rope_export.verdict.findings import node_name

MAX_OPSET = 2**15
MAX_TENSOR_ELEMENTS = 2**48
# The attributes that name an element type.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


class DamagedError(Exception):
    pass


def require_sound(model: ir.Model) -> None:
    """Raise DamagedError at the first fault in a model's text, opsets, graphs, tensors or nodes."""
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
    """Require each text to be UTF-8. protobuf gives bytes in the place of text that does not decode."""
    for text in texts:
        if isinstance(text, bytes):
            raise DamagedError(f"The name or text {brief(text)} is not UTF-8.")


def _require_graph(graph: ir.Graph, outer: set[ir.Value]) -> None:
    """Check a graph and its subgraphs. `outer` has the values that the graphs around it define."""
    node_outputs = [value for node in graph for value in node.outputs]
    defined = {*graph.inputs, *graph.initializers.values(), *node_outputs}
    _require_text([graph.name, graph.doc_string])
    for value in defined:
        dims = [getattr(dim, "value", dim) for dim in value.shape or ()]
        _require_text([value.name, value.doc_string, *dims])
        if value.const_value is not None:
            _require_tensor(value.const_value)

    for value in (*graph.inputs, *graph.outputs):
        if value.dtype == ir.DataType.UNDEFINED:
            raise DamagedError(f"{brief(value.name)} has an undefined type.")
    names = [value.name for value in graph.inputs]
    if not all(names) or len(set(names)) < len(names):
        raise DamagedError("An input has no name of its own.")

    in_scope = defined | outer
    node_inputs = [value for node in graph for value in node.inputs if value]
    for value in (*graph.outputs, *node_inputs):
        if value not in in_scope or not value.name:
            raise DamagedError(f"Nothing gives the value {brief(value.name)}.")

    for node in graph:
        for body in subgraphs(node):
            _require_graph(body, in_scope)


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
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= MAX_TENSOR_ELEMENTS:
        raise DamagedError(f"The tensor {name} has the shape {brief(list(shape))}.")
    try:
        if not isinstance(tensor, ir.ExternalTensor):
            tensor.numpy()
    except (ValueError, TypeError, AssertionError) as error:
        raise DamagedError(f"The data of the tensor {name} does not fill its shape.") from error


class _Schema(NamedTuple):
    """The parts of an operator's schema that are checked. onnx builds these anew each time they are read."""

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
    schema = onnx.defs.get_schema(op_type, opset)
    optional = [parameter.option == OpSchema.FormalParameterOption.Optional for parameter in schema.inputs]
    types = {
        name: str(attribute.type).removeprefix("AttrType.") for name, attribute in schema.attributes.items()
    }
    required = [name for name, attribute in schema.attributes.items() if attribute.required]
    return _Schema(schema.min_input, schema.max_input, schema.max_output, optional, types, required)


def _require_node(node: ir.Node, model: ir.Model) -> None:
    # The attributes are read once, since a node's own mapping is slow.
    attributes = dict(node.attributes.items()) if node.attributes else {}
    notes = node.metadata_props
    _require_text(
        [node.name, node.op_type, node.domain, node.doc_string, *attributes, *notes, *notes.values()]
    )
    for attribute in attributes.values():
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
            _require_tensor(attribute.value)

    fault = _node_fault(node, attributes, model)
    if fault is not None:
        raise DamagedError(f"The {node.op_type} node {brief(node_name(node))} {fault}.")


def _node_fault(node: ir.Node, attributes: dict[str, ir.Attr], model: ir.Model) -> str | None:
    """Describe a node's first fault, as the end of a sentence about it. Return None if it has none."""
    if not node.outputs:
        return "has no output"
    if any(attribute.type == ir.AttributeType.UNDEFINED for attribute in attributes.values()):
        return "has an attribute of an undefined type"
    function = model.functions.get(node.op_identifier()) if model.functions else None
    if function is not None and (
        len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs)
    ):
        return "does not fit its function"

    schema = None if node.domain else _schema(node.op_type, model.opset_imports[""])
    if schema is None:
        return None
    if len(node.inputs) > schema.most_inputs or len(node.outputs) > schema.most_outputs:
        return "has too many inputs or outputs"
    if len(node.inputs) < schema.least_inputs or _omits_required_input(node, schema):
        return "has too few inputs"
    if fault := _attribute_fault(attributes, schema):
        return fault

    if node.op_type == "If" and any(len(body.outputs) != len(node.outputs) for body in subgraphs(node)):
        return "has another number of outputs than its branches"
    if node.op_type == "Constant":
        has_one_value = len(attributes) == 1 and all(name in schema.attribute_types for name in attributes)
        if not has_one_value:
            return "does not have exactly one value"
    return None


def _omits_required_input(node: ir.Node, schema: _Schema) -> bool:
    for index, value in enumerate(node.inputs):
        if value is None:
            # The last formal input may stand for any number of them, and is then not optional.
            is_optional = index < len(schema.optional_inputs) and schema.optional_inputs[index]
            if not is_optional:
                return True
    return False


def _attribute_fault(attributes: dict[str, ir.Attr], schema: _Schema) -> str | None:
    for name in schema.required_attributes:
        if name not in attributes:
            return f"lacks its attribute {name}"
    for name, attribute in attributes.items():
        if name in schema.attribute_types and schema.attribute_types[name] != attribute.type.name:
            return f"has another type for its attribute {name}"
        names_type = name in TYPE_ATTRIBUTES and type(attribute.value) is int
        if names_type and attribute.value not in list(ir.DataType):
            return "names an undefined type"
    return None
