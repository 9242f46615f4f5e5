"""Adding nodes to a graph, and putting them in the place of others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rope_export.onnx_files.dataflow import operands, upstream
from rope_export.onnx_files.nodes import read_by, subgraphs


class Editor:
    """New nodes go just before `place`, or just after it, so the graph stays in order."""

    def __init__(self, place: ir.Node, after: bool = False) -> None:
        assert place.graph is not None
        self._place = place
        self._graph = place.graph
        self._after = after

    def op(
        self, operator: str, *inputs: ir.Value | np.ndarray | list[int] | int, **attributes: Any
    ) -> ir.Value:
        values = [
            value if isinstance(value, ir.Value) else self.constant(np.asarray(value)) for value in inputs
        ]
        return self.insert(ir.node(operator, values, attributes)).outputs[0]

    def constant(self, array: np.ndarray) -> ir.Value:
        return self.insert(ir.node("Constant", [], {"value": ir.tensor(array)})).outputs[0]

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """`[1]`."""
        return self.op("Gather", self.op("Shape", value), [axis])

    def insert(self, node: ir.Node) -> ir.Node:
        if self._after:
            self._graph.insert_after(self._place, node)
            self._place = node
        else:
            self._graph.insert_before(self._place, node)
        return node

    def splice(self, piece: bytes, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Copy in the nodes of a serialized model, and return its outputs."""
        graph = ir.from_proto(onnx.load_from_string(piece)).graph
        copies = dict(zip(graph.inputs, inputs, strict=True))
        for value in graph.initializers.values():
            assert value.const_value is not None
            copies[value] = self.constant(value.const_value.numpy())
        for node in graph:
            operands = [copies[value] if value else None for value in node.inputs]
            copy = ir.node(node.op_type, operands, node.attributes, num_outputs=len(node.outputs))
            copies.update(zip(node.outputs, self.insert(copy).outputs, strict=True))
        return [copies[value] for value in graph.outputs]


def substitute(old: ir.Value, new: ir.Value) -> None:
    """`new`, fresh from an editor, takes over the name and the readers of `old`."""
    name, old.name, new.name = old.name, f"{old.name}.replaced", f"{old.name}.replacing"
    new.name = name
    new.type = old.type
    new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def name_apart(model: ir.Model) -> None:
    """Each graph names its new values by itself, and a subgraph may not repeat a name from outside."""
    taken = set[str | None]()
    for graph in model.graphs():
        for value in (output for node in graph for output in node.outputs if output.name):
            while graph is not model.graph and value.name in taken:
                value.name = f"{value.name}_"
            taken.add(value.name)
        taken.update(value.name for value in (*graph.inputs, *graph.initializers.values()))


def needed_values(graph: ir.Graph) -> set[ir.Value]:
    return {*graph.outputs, *(value for node in _live(graph) for value in read_by(node))}


def _live(graph: ir.Graph) -> list[ir.Node]:
    """A subgraph is kept whole, with whatever its own unused nodes read."""
    return upstream(graph.outputs, inputs_of=lambda node: [*read_by(node), *operands(node)])


def remove_unused(graph: ir.Graph, needed_before: set[ir.Value]) -> None:
    """Remove the nodes that no output needs, and those initializers that only they read."""
    live = set(_live(graph))
    needed = needed_values(graph)
    for node in reversed(list(graph)):
        if node not in live:
            for inner in (node, *(each for body in subgraphs(node) for each in body.all_nodes())):
                inner.resize_inputs(0)
            graph.remove(node)
    for name, value in list(graph.initializers.items()):
        if value in needed_before and value not in needed and not value.is_graph_input():
            del graph.initializers[name]
