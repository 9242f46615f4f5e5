"""Edits that do not know what a node is for, and so make faults that nobody listed.

Each returns what it did, and whether other learned weights would have had the same effect.
"""

import numpy as np
import onnx
from mutation.editor import attribute_of, name_of, require, set_attribute

SIMILAR_OPERATORS = [
    ("Add", "Sub", "Mul", "Div", "Max", "Min"),
    ("Sin", "Cos", "Tanh", "Neg", "Abs", "Relu", "Sqrt", "Reciprocal", "Sigmoid", "Identity"),
    ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    ("And", "Or", "Xor"),
    ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceL2"),
    ("Softmax", "LogSoftmax", "Hardmax"),
    ("RMSNormalization", "LayerNormalization"),
]


def choose_node(editor, layer, test=None):
    """Draw the operator first, so that the many Unsqueeze nodes do not crowd out the one Softmax."""
    nodes = [node for node in layer.nodes if node.op_type != "Constant" and (test is None or test(node))]
    op_type = editor.choose(sorted({node.op_type for node in nodes}))
    return editor.choose(node for node in nodes if node.op_type == op_type)


def choose_edge(editor, layer, test):
    node = choose_node(editor, layer, lambda node: any(name and test(name) for name in node.input))
    return node, editor.choose(slot for slot, name in enumerate(node.input) if name and test(name))


def is_weight_edge(layer, node, slot):
    return layer.anatomy.is_learned(node.input[slot]) or layer.anatomy.is_learned(node.output[0])


def applies_weight(layer, node):
    return node.op_type in ("Mul", "Div") and any(map(layer.anatomy.is_learned, node.input))


def is_whole_projection(layer, name):
    anatomy = layer.anatomy
    node = anatomy.producers.get(name)
    is_piece = node is not None and node.op_type == "Split" and node.input[0] in anatomy.projected
    return name in anatomy.projected or is_piece


def operator_replaced(editor, layer):
    similar = {op_type: group for group in SIMILAR_OPERATORS for op_type in group}
    node = choose_node(editor, layer, lambda node: node.op_type in similar)
    description = name_of(node)
    applied_weight = applies_weight(layer, node)
    node.op_type = editor.choose(op_type for op_type in similar[node.op_type] if op_type != node.op_type)
    weights_only = (applied_weight and applies_weight(layer, node)) or layer.anatomy.is_learned(
        node.output[0]
    )
    return f"{description} became {node.op_type}", weights_only


def node_bypassed(editor, layer):
    node, slot = choose_edge(editor, layer, lambda name: name not in layer.anatomy.constants)
    require(layer.examples[node.input[slot]].dtype == layer.examples[node.output[0]].dtype)
    description = f"{name_of(node)} replaced by its input {slot}"
    editor.replace(node, node.input[slot])
    # Exporters fold away a weight of ones, so a norm that has no weight is a norm with other weights.
    return description, applies_weight(layer, node)


def inputs_exchanged(editor, layer):
    node = choose_node(editor, layer, lambda node: len(set(node.input) - {""}) > 1)
    first, second = editor.random.sample([slot for slot, name in enumerate(node.input) if name], 2)
    names = node.input[first], node.input[second]
    require(names[0] != names[1] and layer.examples[names[0]].dtype == layer.examples[names[1]].dtype)
    node.input[second], node.input[first] = names
    weights_only = all(is_whole_projection(layer, name) for name in names)
    return f"inputs {first} and {second} of {name_of(node)}", weights_only


def outputs_exchanged(editor, layer):
    node = choose_node(editor, layer, lambda node: len(set(node.output) - {""}) > 1)
    description = name_of(node)
    first, second = editor.random.sample([slot for slot, name in enumerate(node.output) if name], 2)
    names = node.output[first], node.output[second]
    require(layer.examples[names[0]].shape == layer.examples[names[1]].shape)
    node.output[second], node.output[first] = names
    return f"outputs {first} and {second} of {description}", is_whole_projection(layer, names[0])


def edge_rewired(editor, layer):
    node, slot = choose_edge(editor, layer, bool)
    old = node.input[slot]

    def kind(name):
        return layer.examples[name].dtype, layer.examples[name].shape

    # Values that are computed earlier cannot close a cycle.
    index = next(index for index, other in enumerate(layer.nodes) if other is node)
    earlier = {name for other in layer.nodes[:index] for name in (*other.input, *other.output)}
    earlier = (earlier | set(node.input)) & layer.values
    candidates = sorted(earlier | set(layer.anatomy.feeder.inputs))
    new = editor.choose(name for name in candidates if name != old and kind(name) == kind(old))
    weights_only = is_weight_edge(layer, node, slot) and new in layer.anatomy.constants
    node.input[slot] = new
    return f"input {slot} of {name_of(node)} reads {new} for {old}", weights_only


def attribute_changed(editor, layer):
    numeric = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS, onnx.AttributeProto.FLOAT)

    def names_on(node):
        return [attribute.name for attribute in node.attribute if attribute.type in numeric]

    node = choose_node(editor, layer, names_on)
    name = editor.choose(names_on(node))
    old = attribute_of(node, name)
    if isinstance(old, list):
        new = editor.random.sample(old, len(old)) if len(old) > 1 else [old[0] + editor.choose([-1, 1])]
    elif isinstance(old, float):
        new = editor.choose([old * 0.5, old * 1.1, old + 0.1, old + 5])
    else:
        new = editor.choose([old - 1, old + 1, old * 2, 0, 1])
    require(new != old)
    set_attribute(node, name, new)
    return f"{name} of {name_of(node)} from {old} to {new}", False


def altered(editor, array):
    """Change all of an array or one element. Return the new array and what was done."""
    if array.dtype.kind == "b":
        changes = {"negated": np.logical_not}
    elif array.dtype.kind == "f":
        changes = {"negated": np.negative, "zeroed": np.zeros_like, "plus 0.5": lambda x: x + 0.5}
        changes |= {"times 0.5": lambda x: x * 0.5, "times 1.05": lambda x: x * 1.05}
    else:
        changes = {"negated": np.negative, "zeroed": np.zeros_like, "doubled": lambda x: x * 2}
        changes |= {"plus 1": lambda x: x + 1, "minus 1": lambda x: x - 1}
    how = editor.choose(changes)
    index = editor.random.randrange(array.size)
    part = editor.choose([slice(None), slice(index, index + 1)])
    result = array.flatten()
    result[part] = changes[how](result[part])
    return result.reshape(array.shape), how if part.start is None else f"element {index} {how}"


def constant_changed(editor, layer):
    node, slot = choose_edge(editor, layer, lambda name: name in layer.anatomy.constants)
    old = node.input[slot]
    require(layer.examples[old].size)
    array, how = altered(editor, layer.examples[old])
    require(not np.array_equal(array, layer.examples[old]))
    is_shared = editor.random.random() < 0.3
    edges = layer.edges_where(lambda name: name == old) if is_shared else [(node, slot)]
    weights_only = all(is_weight_edge(layer, *edge) for edge in edges)
    new = editor.constant(array, array.dtype)
    for reader, index in edges:
        reader.input[index] = new
    shown = layer.examples[old].tolist() if array.size <= 4 else old
    return f"{shown} {how}, at input {slot} of {name_of(node)} ({len(edges)} readers)", weights_only


def operator_inserted(editor, layer):
    node, slot = choose_edge(editor, layer, lambda name: name not in layer.anatomy.constants)
    name = node.input[slot]
    example = layer.examples[name]
    if example.dtype.kind == "b":
        choices = [("Not",)]
    elif example.dtype.kind == "f":
        choices = [("Neg",), ("Abs",), ("Relu",), ("Tanh",), ("Round",), ("Mul", 1.1), ("Add", 0.2)]
        choices += [("Min", 2), ("Max", -2), ("Min", 700)]
    else:
        choices = [("Add", 1), ("Sub", 1), ("Mul", 2), ("Div", 2), ("Mod", 128), ("Mod", 1500), ("Min", 900)]
    op_type, *operands = editor.choose(choices)
    node.input[slot] = editor.op(op_type, name, *(editor.like(name, operand) for operand in operands))
    return f"{op_type}{operands or ''} before input {slot} of {name_of(node)}", False


def axis_reversed(editor, layer):
    node, slot = choose_edge(editor, layer, lambda name: layer.examples[name].ndim > 0)
    axis = editor.random.randrange(layer.examples[node.input[slot]].ndim)
    weights_only = is_weight_edge(layer, node, slot)
    node.input[slot] = editor.op("Slice", node.input[slot], [-1], [-(2**62)], [axis], [-1])
    return f"axis {axis} of input {slot} of {name_of(node)}", weights_only


BLIND_EDITS = [
    operator_replaced,
    node_bypassed,
    inputs_exchanged,
    outputs_exchanged,
    edge_rewired,
    attribute_changed,
    constant_changed,
    operator_inserted,
    axis_reversed,
]
