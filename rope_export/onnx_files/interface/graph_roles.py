"""The roles of inputs whose names do not tell, from the nodes that read them."""

import re
from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from rope_export.onnx_files.dataflow import TRIGONOMETRY, downstream, in_order, value_inputs
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.signature import CONTENT, Role
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION

WEIGHTED = re.compile(r"MatMul|Gemm|Conv")
# The inputs of fused operators that take positions, and a mask or what is counted from one.
POSITION_SLOTS = {
    "RotaryEmbedding": (3,),
    "com.microsoft:RotaryEmbedding": (1,),
    "com.microsoft:MRotaryEmbedding": (1,),
    GROUP_QUERY_ATTENTION: (9,),
}
MASK_SLOTS = {GROUP_QUERY_ATTENTION: (5,), "Attention": (3, 6), "com.microsoft:MultiHeadAttention": (4, 5)}


def roles_from_graph(
    model: ir.Model, roles: Mapping[ir.Value, Role], unnamed: list[ir.Value]
) -> dict[ir.Value, Role]:
    """For those of `unnamed` that say where tokens are. At least one input stays content."""
    found: dict[ir.Value, Role] = {}
    graph = (as_it_runs(model) if unnamed else model).graph
    copies = dict(zip(model.graph.inputs, graph.inputs, strict=True))
    for value in reversed(unnamed):
        others = [
            copies[each] for each, role in {**roles, **found}.items() if role in CONTENT and each is not value
        ]
        if others and (role := _role(graph, copies[value], downstream(graph, others))):
            found[value] = role
    return found


def _role(graph: ir.Graph, value: ir.Value, content: set[ir.Value]) -> Role | None:
    """Positions become tables that scale the content. A mask is counted, or ends in a softmax."""
    own = downstream(graph, [value]) - content
    nodes = [node for node in in_order(graph) if not own.isdisjoint(value_inputs(node))]
    meetings = [
        (node, at)
        for node in nodes
        if node.outputs[0] in content
        for at, x in enumerate(node.inputs)
        if x in own
    ]
    is_counted = any(operator(node) == "CumSum" for node in nodes if node.outputs[0] in own)
    is_integer = value.dtype is not None and not value.dtype.is_floating_point()
    lookups = [
        node.outputs[0]
        for node in nodes
        if node.outputs[0] in own
        if operator(node) in TRIGONOMETRY
        or (operator(node) in ("Gather", "Slice") and not own.isdisjoint(node.inputs[1:]))
    ]
    tables = set(_reached(lookups, lambda node: node.outputs[0] in own and not WEIGHTED.search(node.op_type)))
    if any(
        at in POSITION_SLOTS.get(operator(node), ()) or (_scales(node) and node.inputs[at] in tables)
        for node, at in meetings
    ):
        if value.shape is not None and all(dim == 1 for dim in value.shape) and len(value.shape) < 2:
            return Role.PAST_LENGTH
        return Role.MASK if is_counted else Role.POSITIONS
    if any(WEIGHTED.search(node.op_type) for node in nodes if node.outputs[0] in own):
        return None
    if any(at in MASK_SLOTS.get(operator(node), ()) or _ends_in_softmax(node) for node, at in meetings):
        return Role.MASK if not lookups and (is_integer or len(value.shape or ()) in (2, 4)) else None
    projected = downstream(graph, (n.outputs[0] for n in in_order(graph) if WEIGHTED.search(n.op_type)))
    scaled = [node for node, _ in meetings if _scales(node) and not projected.isdisjoint(node.inputs)]
    return Role.TABLES if not is_integer and len(scaled) == len(meetings) > 1 else None


def _scales(node: ir.Node) -> bool:
    return operator(node) in ("Mul", "MatMul", "Einsum", *POSITION_SLOTS)


def _ends_in_softmax(meeting: ir.Node) -> bool:
    if operator(meeting) not in ("Add", "Where"):
        return False
    scores = _reached(
        list(meeting.outputs),
        lambda node: operator(node) in ("Cast", "Add", "Where", "Max", "Mul", "Reshape"),
    )
    return any(operator(node) == "Softmax" for value in scores for node in value.consumers())


def _reached(values: list[ir.Value], through: Callable[[ir.Node], bool]) -> Iterator[ir.Value]:
    pending = list(values)
    seen = set(values)
    while pending:
        yield (value := pending.pop())
        later = {output for node in value.consumers() if through(node) for output in node.outputs} - seen
        seen |= later
        pending += later
