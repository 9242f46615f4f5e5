"""What each value of a graph depends on."""

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from rope_export.onnx_files.nodes import RANDOM_OPERATORS, operator, read_by
from rope_export.onnx_files.signature import CONTENT, Role, Signature

SHAPE_READERS = ("Shape", "Size")
TRIGONOMETRY = ("Sin", "Cos")
# The inputs whose elements decide the shape of the result.
SIZING_INPUTS = dict.fromkeys(
    ("Slice", "Reshape", "Expand", "Tile", "TopK", "Pad", "Resize", "Split", "Compress"), slice(1, None)
) | dict.fromkeys(
    ("Range", "ConstantOfShape", "NonZero", "Unique", "NonMaxSuppression", "If", "Loop"), slice(None)
)


def value_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements matter to the result, not only their shape or type."""
    if operator(node) in SHAPE_READERS:
        return []
    return list(read_by(node))[: 1 if operator(node) == "CastLike" else None]


def downstream(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    reached = set(sources)
    for node in graph:
        if not reached.isdisjoint(value_inputs(node)):
            reached.update(node.outputs)
    return reached


def upstream(
    values: Iterable[ir.Value],
    stop: Collection[ir.Value] = (),
    inputs_of: Callable[[ir.Node], Iterable[ir.Value]] = read_by,
) -> list[ir.Node]:
    """The nodes of the main graph that `values` need, each after its own inputs."""
    ordered: dict[ir.Node, None] = {}
    pending: list[tuple[ir.Value, bool]] = [(value, False) for value in values]
    graph = pending[0][0].graph if pending else None
    while pending:
        value, inputs_done = pending.pop()
        node = value.producer()
        if node is None or value in stop or node in ordered or node.graph is not graph:
            continue
        if inputs_done:
            ordered[node] = None
        else:
            pending += [(value, True), *((each, False) for each in inputs_of(node))]
    return list(ordered)


class Flow:
    def __init__(self, model: ir.Model, signature: Signature) -> None:
        graph = model.graph
        self.order = {node: index for index, node in enumerate(graph)}
        self.same = _repeated_casts(graph)
        # Whatever depends on the elements of tokens, pixels or activations.
        names = {info.name for info in signature.having(*CONTENT, Role.PAST) if not info.says_where}
        self.content = downstream(graph, (value for value in graph.inputs if value.name in names))
        # Whatever depends on the elements of any input, even one with a default, or only through a shape.
        self.varying, self.sized_by_data = set(graph.inputs), set[ir.Value]()
        for node in graph:
            deciding = node.inputs[SIZING_INPUTS.get(operator(node), slice(0))]
            if not self.varying.isdisjoint(deciding) or not self.sized_by_data.isdisjoint(read_by(node)):
                self.sized_by_data.update(node.outputs)
                self.varying.update(node.outputs)
            elif operator(node) in RANDOM_OPERATORS or not self.varying.isdisjoint(value_inputs(node)):
                self.varying.update(node.outputs)


def _repeated_casts(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """The TorchScript exporter casts a value again for each use. Each result maps to the first."""
    firsts: dict[tuple[ir.Value, int], ir.Value] = {}
    same: dict[ir.Value, ir.Value] = {}
    for node in graph:
        if operator(node) == "Cast" and node.inputs and (source := node.inputs[0]):
            to, result = node.attributes.get_int("to", 0), node.outputs[0]
            same[result] = firsts.setdefault((same.get(source, source), to), result)
            firsts[same[result], to] = same[result]
    return same
