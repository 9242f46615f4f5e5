"""Small questions about a graph's nodes and inputs."""

from collections.abc import Iterator

import onnx_ir as ir


def operator(node: ir.Node | None) -> str:
    """Return a node's operator, with its domain unless that is the standard one. Return "" for None.

    The domain matters, since another domain's Tile is not Tile.
    """
    if node is None:
        return ""
    return f"{node.domain}:{node.op_type}" if node.domain else node.op_type


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def scalar_of(value: ir.Value | None) -> float | None:
    """Return the number that a constant of one element holds, or None for any other value."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1:
        return None
    return float(tensor.numpy().item())


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the nodes of the main graph, of subgraphs at any depth, and of functions."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    if not node.attributes:
        return []
    attributes = node.attributes.values()
    return [
        attribute.as_graph()
        for attribute in attributes
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref()
    ]


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that a caller must feed. Old exporters list weights among the inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def read_by(node: ir.Node) -> Iterator[ir.Value]:
    """Yield a node's inputs, and whatever its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        for inner in graph:
            yield from read_by(inner)


def readers(value: ir.Value, through: tuple[str, ...]) -> Iterator[tuple[ir.Node, int]]:
    """Yield each node that reads a value, with the index of that input, past the operators in `through`."""
    pending = [value]
    seen = {value}
    while pending:
        for node, index in pending.pop().uses():
            if operator(node) not in through:
                yield node, index
            elif node.outputs and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])


def fixed_lengths(value: ir.Value) -> tuple[int | None, ...]:
    """Return a value's shape, with None for a dynamic axis.

    The exporter writes some fixed lengths as names, such as "2".
    """
    return tuple(int(str(dim)) if str(dim).isdecimal() else None for dim in value.shape or ())
