"""Small questions about a graph's nodes and inputs."""

from collections.abc import Iterator

import onnx_ir as ir

RANDOM_OPERATORS = (
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial",
)  # fmt: skip


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Those of the main graph, of subgraphs at any depth, and of functions."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    """Old exporters list weights among the inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def read_by(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and whatever its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            for inner in attribute.as_graph():
                yield from read_by(inner)
