"""Adding nodes to a graph, and putting them in the place of others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rope_export.onnx_files.dataflow import operands, upstream
from rope_export.onnx_files.nodes import read_by, subgraphs
from rope_export.onnx_files.operator_groups import RUNTIME_DOMAIN


class Editor:
    """Adds nodes just before the node `place`, or just after it, so that the graph stays in order."""

    def __init__(self, place: ir.Node, after: bool = False) -> None:
        assert place.graph is not None
        self._place = place
        self._graph = place.graph
        self._after = after

    def op(
        self, operator: str, *inputs: ir.Value | np.ndarray | list[int] | int, **attributes: Any
    ) -> ir.Value:
        """Add a standard operator and return its output. An input that is not a value becomes a constant."""
        values = [
            value if isinstance(value, ir.Value) else self.constant(np.asarray(value)) for value in inputs
        ]
        return self.insert(ir.node(operator, values, attributes)).outputs[0]

    def constant(self, array: np.ndarray) -> ir.Value:
        return self.insert(ir.node("Constant", [], {"value": ir.tensor(array)})).outputs[0]

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """Add nodes that give the length of an axis, as a tensor of shape `[1]`."""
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
    """Let `new`, fresh from an editor, take over the name and the readers of `old`."""
    name = old.name
    old.name = f"{name}.replaced"
    new.name = f"{name}.replacing"
    new.name = name
    new.type = old.type
    new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def name_apart(model: ir.Model) -> None:
    """Rename the values of subgraphs whose names are taken.

    Each graph names its new values by itself, and a subgraph may not repeat a name from outside.
    """
    taken = set[str | None]()
    for graph in model.graphs():
        outputs = [output for node in graph for output in node.outputs]
        for value in outputs:
            if not value.name:
                continue
            while graph is not model.graph and value.name in taken:
                value.name = f"{value.name}_"
            taken.add(value.name)
        taken.update(value.name for value in (*graph.inputs, *graph.initializers.values()))


def needed_values(graph: ir.Graph) -> set[ir.Value]:
    """Return a graph's outputs, and all the values that are read on the way to them."""
    return {*graph.outputs, *(value for node in _live(graph) for value in read_by(node))}


def _live(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes that the outputs need. A subgraph is kept whole, with what its unused nodes read."""
    return upstream(graph.outputs, inputs_of=lambda node: [*read_by(node), *operands(node)])


def remove_unused(graph: ir.Graph, needed_before: set[ir.Value]) -> None:
    """Remove the nodes that no output needs, and those initializers that only they read.

    Args:
        graph: The graph, after an edit.
        needed_before: What `needed_values` gave before the edit. Initializers that were unused then stay.
    """
    live = set(_live(graph))
    needed = needed_values(graph)
    for node in reversed(list(graph)):
        if node not in live:
            nested = [inner for body in subgraphs(node) for inner in body.all_nodes()]
            for unused in (node, *nested):
                unused.resize_inputs(0)
            graph.remove(node)

    for name, value in list(graph.initializers.items()):
        if value in needed_before and value not in needed and not value.is_graph_input():
            del graph.initializers[name]


def runtime_node(
    editor: Editor, name: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], outputs: int = 1
) -> Sequence[ir.Value]:
    """Add one of onnxruntime's own operators, and return its outputs."""
    node = editor.insert(ir.node(name, inputs, attributes, domain=RUNTIME_DOMAIN, num_outputs=outputs))
    assert node.graph is not None
    node.graph.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    return node.outputs


def replace_outputs(node: ir.Node, results: Sequence[ir.Value]) -> None:
    for old, new in zip(node.outputs, results, strict=False):
        substitute(old, new)
