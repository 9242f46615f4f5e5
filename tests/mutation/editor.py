"""A copy of a graph that is being edited, with an example of each of its values."""

import numpy as np
import onnx
from mutation.feeding import session_of
from onnx import helper, numpy_helper

SIZE_OPERATORS = ("Shape", "Size")


class NotApplicableError(Exception):
    """The graph has no place for this edit."""


def require(condition):
    if not condition:
        raise NotApplicableError


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def reads(node):
    """Return the values that the node reads, with those that its branches take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        inner = {name for child in graph.node for name in child.output}
        inner |= {value.name for value in (*graph.initializer, *graph.input)}
        names += [name for child in graph.node for name in reads(child) if name not in inner]
    return names


def attribute_of(node, name, default=None):
    values = (helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name)
    return next(values, default)


def set_attribute(node, name, value):
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


def name_of(node):
    return f"{node.op_type} -> {node.output[0]}"


def copy_of(proto):
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def examples_of(model, feeds):
    """Run the graph and return every value. Shape inference would stop at onnxruntime's operators."""
    exposed = copy_of(model)
    outputs = {value.name for value in model.graph.output}
    for node in model.graph.node:
        exposed.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in node.output if name not in {"", *outputs}
        )
    names = [value.name for value in exposed.graph.output]
    computed = dict(zip(names, session_of(exposed).run(names, feeds), strict=True))
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return feeds | stored | computed


class Editor:
    def __init__(self, model, examples, random, recent=()):
        self.model = copy_of(model)
        self.examples = dict(examples)
        self.random = random
        self.nodes = [copy_of(node) for node in model.graph.node]
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.opset = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
        # These are the values that an earlier edit of the same mutant made.
        self.recent = set(recent)
        self.made = []

    def choose(self, candidates):
        candidates = list(candidates)
        require(candidates)
        return self.random.choice(candidates)

    def choose_node(self, candidates):
        """Prefer the nodes at an earlier edit, because a respelling there may hide its fault."""
        candidates = list(candidates)
        near = [node for node in candidates if self.recent & {*node.input, *node.output}]
        return self.choose(near if near and self.random.random() < 0.7 else candidates)

    def fresh_name(self):
        self.made.append(f"value_{self.random.getrandbits(40):x}")
        return self.made[-1]

    def constant(self, value, dtype=np.int64):
        name = self.fresh_name()
        self.examples[name] = np.asarray(value, dtype)
        self.model.graph.initializer.append(numpy_helper.from_array(self.examples[name], name))
        return name

    def like(self, name, value):
        """Add a constant with the type of the named value."""
        return self.constant(value, self.examples[name].dtype)

    def element_type(self, name):
        return helper.np_dtype_to_tensor_dtype(self.examples[name].dtype)

    def op(self, op_type, *inputs, **attributes):
        """Add a node and return its output. Plain integers among the inputs become constants."""
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        output = self.fresh_name()
        self.nodes.append(helper.make_node(op_type, names, [output], f"node_{output}", **attributes))
        return output

    def size(self, name, axis):
        return self.op("Gather", self.op("Shape", name), axis)

    def indices(self, name, axis):
        """Count along one axis of the value, in a shape that broadcasts against it."""
        shape = [1] * self.examples[name].ndim
        shape[axis] = -1
        return self.op("Reshape", self.op("Range", 0, self.size(name, axis), 1), shape)

    def reduce(self, op_type, name, axis):
        if self.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, name, [axis])
        return self.op(op_type, name, axes=[axis])

    def detach(self, node, slot=0):
        """Give an output of the node a new name, and return the old one for `define` to fill."""
        name = node.output[slot]
        node.output[slot] = self.fresh_name()
        self.examples[node.output[slot]] = self.examples[name]
        return name

    def define(self, name, source):
        """Give the name to the output of the node just added, or else to a copy of the source."""
        if self.nodes[-1].output[0] != source or source in self.examples:
            self.op("Identity", source)
        self.nodes[-1].output[0] = name

    def replace(self, node, source):
        """Let everything that read the node's first output read the source."""
        self.define(self.detach(node), source)

    def finish(self):
        """Return the model, with its nodes in order and without those that are no longer used."""
        producers = {name: node for node in self.nodes for name in node.output if name}
        graph = self.model.graph
        ordered = []
        seen = set()
        pending = [(value.name, False) for value in reversed(graph.output)]
        while pending:
            name, inputs_are_done = pending.pop()
            if inputs_are_done:
                ordered.append(producers[name])
            elif name in producers and name not in seen:
                seen.update(producers[name].output)
                pending.append((name, True))
                pending += [(source, False) for source in reversed(reads(producers[name]))]
            else:
                seen.add(name)
        del graph.node[:]
        graph.node.extend(ordered)
        for values in (graph.initializer, graph.value_info):
            for index in reversed(range(len(values))):
                if values[index].name not in seen:
                    del values[index]
        return self.model
