"""Edits that keep what a layer computes. Each returns what it did."""

import numpy as np
import onnx
from mutation.editor import attribute_of, copy_of, name_of, reads, require, subgraphs
from onnx import helper, numpy_helper


def choose_edge(editor, layer, test):
    edges = layer.edges_where(test)
    node = editor.choose_node(node for node, _ in edges)
    return editor.choose(edge for edge in edges if edge[0] is node)


def choose_float_edge(editor, layer):
    anatomy = layer.anatomy
    return choose_edge(editor, layer, lambda name: anatomy.is_float(name) and name not in anatomy.constants)


def identity_inserted(editor, layer):
    node, slot = choose_edge(editor, layer, bool)
    node.input[slot] = editor.op("Identity", node.input[slot])
    return f"before input {slot} of {name_of(node)}"


def neutral_arithmetic(editor, layer):
    node, slot = choose_float_edge(editor, layer)
    name = node.input[slot]
    op_type, operand = editor.choose([("Mul", 1), ("Div", 1), ("Add", 0), ("Sub", 0)])
    node.input[slot] = editor.op(op_type, name, editor.like(name, operand))
    return f"{op_type} with {operand} before input {slot} of {name_of(node)}"


def negated_twice(editor, layer):
    node, slot = choose_float_edge(editor, layer)
    node.input[slot] = editor.op("Neg", editor.op("Neg", node.input[slot]))
    return f"before input {slot} of {name_of(node)}"


def negation_respelt(editor, layer):
    node = editor.choose_node(layer.with_type("Neg"))
    description = name_of(node)
    name = node.input[0]
    op_type = editor.choose(["Mul", "Div", "Sub"])
    operands = (editor.like(name, 0), name) if op_type == "Sub" else (name, editor.like(name, -1))
    editor.replace(node, editor.op(op_type, *operands))
    return f"{description} as {op_type}"


def reciprocal_constant(editor, layer):
    def has_scalar(node):
        example = layer.examples[node.input[1]]
        return node.input[1] in layer.anatomy.constants and example.dtype.kind == "f" and example.size == 1

    node = editor.choose_node(filter(has_scalar, layer.with_type("Mul", "Div")))
    constant = layer.examples[node.input[1]]
    require(1e-4 < abs(constant) < 1e4)
    node.op_type = "Div" if node.op_type == "Mul" else "Mul"
    node.input[1] = editor.constant(1 / constant, constant.dtype)
    return f"now {name_of(node)}"


def operands_commuted(editor, layer):
    node = editor.choose_node(layer.with_type("Add", "Mul", "And", "Or", "Equal", "Max"))
    node.input.reverse()
    return name_of(node)


def comparison_mirrored(editor, layer):
    mirrors = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual"}
    mirrors |= {right: left for left, right in mirrors.items()}
    node = editor.choose_node(layer.with_type(*mirrors))
    node.op_type = mirrors[node.op_type]
    node.input.reverse()
    return f"now {name_of(node)}"


def sum_respelt(editor, layer):
    node = editor.choose_node(layer.with_type("Add", "Sub"))
    node.op_type = "Sub" if node.op_type == "Add" else "Add"
    node.input[1] = editor.op("Neg", node.input[1])
    return f"now {name_of(node)}, of a negated operand"


def sliced_channels(layer, node):
    """Return the channels that a Slice takes from the last axis of an activation."""
    require(node.input[0] in layer.anatomy.activations and len(node.input) > 3)
    require(layer.anatomy.constants.issuperset(node.input[1:]))
    example = layer.examples[node.input[0]]
    starts, ends, axes, *steps = (layer.examples[name] for name in node.input[1:])
    require(axes.tolist() in ([-1], [example.ndim - 1]))
    return range(example.shape[-1])[starts[0] : ends[0] : steps[0][0] if steps else 1]


def slice_as_split(editor, layer):
    node = editor.choose_node(layer.with_type("Slice"))
    description = name_of(node)
    channels = sliced_channels(layer, node)
    require(editor.opset >= 13 and channels.step == 1)
    sizes = [channels.start, len(channels), layer.examples[node.input[0]].shape[-1] - channels.stop]
    outputs = [editor.fresh_name(), editor.detach(node), editor.fresh_name()]
    outputs = [name for name, size in zip(outputs, sizes, strict=True) if size]
    inputs = [node.input[0], editor.constant([size for size in sizes if size])]
    editor.nodes.append(helper.make_node("Split", inputs, outputs, axis=-1))
    return description


def slice_as_gather(editor, layer):
    node = editor.choose_node(layer.with_type("Slice"))
    description = name_of(node)
    editor.replace(node, editor.op("Gather", node.input[0], list(sliced_channels(layer, node)), axis=-1))
    return description


def split_as_slices(editor, layer):
    node = editor.choose_node(layer.with_type("Split"))
    description = name_of(node)
    require(attribute_of(node, "axis", 0) in (-1, layer.examples[node.input[0]].ndim - 1))
    start = 0
    for slot, name in enumerate(node.output):
        end = start + layer.examples[name].shape[-1]
        editor.define(editor.detach(node, slot), editor.op("Slice", node.input[0], [start], [end], [-1]))
        start = end
    return description


def transposed_twice(editor, layer):
    node, slot = choose_edge(editor, layer, lambda name: layer.examples[name].ndim > 1)
    rank = layer.examples[node.input[slot]].ndim
    order = editor.random.sample(range(rank), rank)
    there = editor.op("Transpose", node.input[slot], perm=order)
    node.input[slot] = editor.op("Transpose", there, perm=np.argsort(order).tolist())
    return f"by {order} before input {slot} of {name_of(node)}"


def flattened_and_restored(editor, layer):
    node, slot = choose_float_edge(editor, layer)
    name = node.input[slot]
    # A past may be empty, and Reshape gives a size of zero another meaning.
    require(name not in layer.anatomy.feeder.pasts)
    node.input[slot] = editor.op("Reshape", editor.op("Reshape", name, [-1]), editor.op("Shape", name))
    return f"before input {slot} of {name_of(node)}"


def product_as_einsum(editor, layer):
    require(editor.opset >= 12 and not layer.is_fused)
    node = editor.choose_node(layer.products)
    require(all(layer.examples[name].ndim == 4 for name in node.input))
    description = name_of(node)
    editor.replace(node, editor.op("Einsum", *node.input, equation="bhij,bhjk->bhik"))
    return description


def product_transposed(editor, layer):
    require(not layer.is_fused)
    node = editor.choose_node(layer.products)
    require(all(layer.examples[name].ndim == 4 for name in node.input))
    description = name_of(node)
    left, right = (editor.op("Transpose", name, perm=[0, 1, 3, 2]) for name in node.input)
    editor.replace(node, editor.op("Transpose", editor.op("MatMul", right, left), perm=[0, 1, 3, 2]))
    return description


def scale_moved(editor, layer):
    places = ["q", "k"] if layer.is_fused else ["q", "k", "scores"]
    # A fused node writes its keys to the cache, whose contents would then change.
    require(not layer.is_fused or not layer.anatomy.feeder.pasts)
    factor = editor.choose([0.25, 0.5, 3.0])
    source, target = editor.random.sample(places, 2)
    for place, value in ((source, 1 / factor), (target, factor)):
        if place == "scores":
            product = layer.products[0]
            name = editor.detach(product)
            editor.define(name, editor.op("Mul", product.output[0], editor.like(name, value)))
        else:
            node, slot = layer.edge_of(place)
            node.input[slot] = editor.op("Mul", node.input[slot], editor.like(node.input[slot], value))
    return f"a factor of {factor} moved from {source} to {target}"


def softmax_spelt_out(editor, layer):
    require(not layer.is_fused)
    scores = layer.core.input[0]
    require(attribute_of(layer.core, "axis", -1) in (-1, layer.examples[scores].ndim - 1))
    if editor.random.random() < 0.3:
        editor.replace(layer.core, editor.op("Exp", editor.op("LogSoftmax", scores, axis=-1)))
        return "as Exp of LogSoftmax"
    powers = editor.op("Exp", editor.op("Sub", scores, editor.reduce("ReduceMax", scores, -1)))
    editor.replace(layer.core, editor.op("Div", powers, editor.reduce("ReduceSum", powers, -1)))
    return "as Exp over its sum"


def cast_round_trip(editor, layer):
    wider = {"float16": "FLOAT", "float32": "DOUBLE", "int32": "INT64", "bool": "INT32"}
    node, slot = choose_edge(editor, layer, lambda name: layer.examples[name].dtype.name in wider)
    name = node.input[slot]
    through = wider[layer.examples[name].dtype.name]
    widened = editor.op("Cast", name, to=getattr(onnx.TensorProto, through))
    node.input[slot] = editor.op("Cast", widened, to=editor.element_type(name))
    return f"through {through} before input {slot} of {name_of(node)}"


def constant_as_node(editor, layer):
    node, slot = choose_edge(editor, layer, lambda name: name in layer.anatomy.constants)
    node.input[slot] = editor.op("Constant", value=numpy_helper.from_array(layer.examples[node.input[slot]]))
    return f"input {slot} of {name_of(node)}"


def take_chain(editor, layer):
    """Remove a few consecutive nodes, and return them with their inputs and the outputs that are used."""
    candidates = [node for node in layer.nodes if node.input and not subgraphs(node)]
    chain = [editor.choose_node(candidates)]
    for _ in range(editor.random.randrange(6)):
        # A node that feeds nothing else can join the chain without closing a cycle.
        feeding = [node for node in candidates if node.output[0] in chain[0].input and len(node.output) == 1]
        private = [node for node in feeding if len(layer.anatomy.consumers[node.output[0]]) == 1]
        if private:
            chain.insert(0, editor.choose(private))
    made = [name for node in chain for name in node.output if name]
    inputs = list(dict.fromkeys(name for node in chain for name in reads(node) if name not in made))
    outputs = [name for name in made if name in chain[-1].output or name in layer.anatomy.feeder.presents]
    editor.nodes[:] = [node for node in editor.nodes if all(node is not taken for taken in chain)]
    return chain, inputs, outputs


def branch_of(editor, chain, outputs):
    names = {name: editor.fresh_name() for node in chain for name in node.output if name}
    nodes = [copy_of(node) for node in chain]
    for node in nodes:
        node.name = editor.fresh_name()
        rename(node, names)
    results = [
        helper.make_tensor_value_info(names[name], editor.element_type(name), None) for name in outputs
    ]
    return helper.make_graph(nodes, editor.fresh_name(), [], results)


def wrapped_in_if(editor, layer):
    chain, _, outputs = take_chain(editor, layer)
    condition = editor.op("Greater", editor.size(layer.anatomy.feeder.content, 0), 1)
    branches = {name: branch_of(editor, chain, outputs) for name in ("then_branch", "else_branch")}
    editor.nodes.append(helper.make_node("If", [condition], outputs, **branches))
    return f"{len(chain)} nodes up to {name_of(chain[-1])}"


def wrapped_in_function(editor, layer):
    chain, inputs, outputs = take_chain(editor, layer)
    model = editor.model
    name = editor.fresh_name()
    model.functions.append(helper.make_function("local", name, inputs, outputs, chain, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.ir_version = max(model.ir_version, 8)
    editor.nodes.append(helper.make_node(name, inputs, outputs, domain="local"))
    return f"{len(chain)} nodes up to {name_of(chain[-1])}"


def value_info_dropped(editor, layer):
    require(editor.model.graph.value_info)
    del editor.model.graph.value_info[:]
    return "all of it"


def rename(node, names):
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in subgraphs(node):
        for child in graph.node:
            rename(child, names)


def names_scrambled(editor, layer):
    graph = editor.model.graph
    public = {value.name for value in (*graph.input, *graph.output)}
    private = [*editor.producers, *(tensor.name for tensor in graph.initializer)]
    names = {name: editor.fresh_name() for name in private if name not in public}
    for value in (*graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in editor.nodes:
        rename(node, names)
        node.name = editor.fresh_name()
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return "all but the inputs and outputs"


RESPELLINGS = [
    identity_inserted,
    neutral_arithmetic,
    negated_twice,
    negation_respelt,
    reciprocal_constant,
    operands_commuted,
    comparison_mirrored,
    sum_respelt,
    slice_as_split,
    slice_as_gather,
    split_as_slices,
    transposed_twice,
    flattened_and_restored,
    product_as_einsum,
    product_transposed,
    scale_moved,
    softmax_spelt_out,
    cast_round_trip,
    constant_as_node,
    wrapped_in_if,
    wrapped_in_function,
    value_info_dropped,
    names_scrambled,
]
