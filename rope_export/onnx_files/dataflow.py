"""What each value of a graph depends on."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature
from rope_export.onnx_files.nodes import operator, read_by, subgraphs
from rope_export.onnx_files.operator_groups import RANDOM_OPERATORS

SHAPE_READERS = ("Shape", "Size")
TRIGONOMETRY = ("Sin", "Cos")
REDUCTIONS = tuple(
    f"Reduce{kind}"
    for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
)
# The inputs whose elements decide the shape of the result.
SIZING_INPUTS = {
    **dict.fromkeys(("Slice", "Reshape", "Expand", "Tile", "TopK", "Pad", "Resize", "Split"), slice(1, None)),
    **dict.fromkeys(("Compress", "Unsqueeze", "Squeeze", "Upsample", *REDUCTIONS), slice(1, None)),
    **dict.fromkeys(("Range", "ConstantOfShape", "NonZero", "Unique", "NonMaxSuppression"), slice(None)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "SplitToSequence"), slice(1, None)),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), slice(None)),
    **dict.fromkeys(("If", "Loop"), slice(None)),
    "MaxUnpool": slice(2, None),
    "OneHot": slice(1, 2),
}


def operands(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the results of its subgraphs."""
    return [*filter(None, node.inputs), *(value for graph in subgraphs(node) for value in graph.outputs)]


def value_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the operands whose elements matter to the result, not only their shape or type."""
    name = operator(node)
    if name in SHAPE_READERS:
        return []
    if name == "CastLike":
        return operands(node)[:1]
    return operands(node)


def in_order(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield a graph's nodes, with those of each subgraph ahead of the node that holds it."""
    for node in graph:
        for body in subgraphs(node):
            yield from in_order(body)
        yield node


def downstream(
    graph: ir.Graph,
    sources: Iterable[ir.Value],
    inputs_of: Callable[[ir.Node], list[ir.Value]] = value_inputs,
) -> set[ir.Value]:
    """Return `sources` and all the values that depend on them.

    Args:
        graph: A graph whose nodes are in order.
        sources: The values to start from.
        inputs_of: Gives the values that a node's outputs count as depending on.
    """
    reached = set(sources)

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                # A loop may hand anything that it reads to its next round.
                if body.inputs and not reached.isdisjoint(read_by(node)):
                    reached.update(body.inputs)
                visit(body)
            if not reached.isdisjoint(inputs_of(node)):
                reached.update(node.outputs)

    visit(graph)
    return reached


def upstream(
    values: Iterable[ir.Value],
    stop: Collection[ir.Value] = (),
    inputs_of: Callable[[ir.Node], Iterable[ir.Value]] = operands,
) -> list[ir.Node]:
    """Return the nodes that `values` need, each after its own inputs.

    Args:
        values: The values to start from.
        stop: Values that count as given, so that their producers are not needed.
        inputs_of: Gives the values that a node needs.
    """
    ordered: dict[ir.Node, None] = {}
    pending: list[tuple[ir.Value, bool]] = [(value, False) for value in values]
    while pending:
        value, inputs_done = pending.pop()
        node = value.producer()
        if node is None or value in stop or node in ordered:
            continue
        if inputs_done:
            ordered[node] = None
        else:
            pending.append((value, True))
            pending += [(operand, False) for operand in inputs_of(node)]
    return list(ordered)


class Flow:
    """The values of a graph, in sets by what they depend on.

    Attributes:
        order: The index of each node, with subgraphs ahead of the nodes that hold them.
        owners: The node that holds each subgraph.
        content: Whatever depends on the elements of tokens, pixels or activations.
        from_elements: Whatever depends on the elements of any input, and not only through a shape.
        dependent: Whatever depends on an input in any way, if only on its shape.
        varying: Whatever is random or depends on the elements of any input, even one with a default, if only
            through a shape.
        sized_by_data: Whatever may have a shape that a varying value decides.
    """

    def __init__(self, model: ir.Model, signature: Signature) -> None:
        graph = model.graph
        self.order = {node: index for index, node in enumerate(in_order(graph))}
        self.owners = {body: node for node in self.order for body in subgraphs(node)}

        content_names = {info.name for info in signature.having(*CONTENT, Role.PAST) if not info.says_where}
        self.content = downstream(graph, (value for value in graph.inputs if value.name in content_names))
        self.from_elements = downstream(graph, graph.inputs)
        self.dependent = downstream(graph, graph.inputs, operands)

        self.varying = {value for body in (graph, *self.owners) for value in body.inputs}
        self.sized_by_data = set[ir.Value]()
        for node in self.order:
            sizing = node.inputs[SIZING_INPUTS.get(operator(node), slice(0))]
            if not self.varying.isdisjoint(sizing) or not self.sized_by_data.isdisjoint(operands(node)):
                self.sized_by_data.update(node.outputs)
                self.varying.update(node.outputs)
            elif operator(node) in RANDOM_OPERATORS or not self.varying.isdisjoint(value_inputs(node)):
                self.varying.update(node.outputs)


def sin_cos_count(model: ir.Model) -> int:
    return sum(operator(node) in TRIGONOMETRY for node in model.graph)
