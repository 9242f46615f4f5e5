"""Infers the roles of inputs whose names do not tell, from the nodes that read them.

An input's "branch" is the values that depend on it and on no content. A "meeting" is a node that combines a
value of that branch with the content.
"""

import re
from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from rope_export.onnx_files.dataflow import TRIGONOMETRY, downstream, in_order, value_inputs
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.signature import CONTENT, Role
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION

# The operators that apply weights.
WEIGHTED = re.compile(r"MatMul|Gemm|Conv")
# The inputs of fused operators that take positions, and a mask or what is counted from one.
POSITION_SLOTS = {
    "RotaryEmbedding": (3,),
    "com.microsoft:RotaryEmbedding": (1,),
    "com.microsoft:MRotaryEmbedding": (1,),
    GROUP_QUERY_ATTENTION: (9,),
}
MASK_SLOTS = {GROUP_QUERY_ATTENTION: (5,), "Attention": (3, 6), "com.microsoft:MultiHeadAttention": (4, 5)}

# The node, and the index of its input that comes from the branch.
Meeting = tuple[ir.Node, int]


def roles_from_graph(
    model: ir.Model, roles: Mapping[ir.Value, Role], unnamed: list[ir.Value]
) -> dict[ir.Value, Role]:
    """Return the roles of those inputs of `unnamed` that say where tokens are.

    At least one input stays content.

    Args:
        model: The graph.
        roles: The role that each input has so far.
        unnamed: The inputs that count as content only because their names say nothing.
    """
    if not unnamed:
        return {}
    graph = as_it_runs(model).graph
    copies = dict(zip(model.graph.inputs, graph.inputs, strict=True))

    inferred: dict[ir.Value, Role] = {}
    for candidate in reversed(unnamed):
        roles_so_far = {**roles, **inferred}
        content_inputs = [
            copies[value]
            for value, role in roles_so_far.items()
            if role in CONTENT and value is not candidate
        ]
        if not content_inputs:
            continue
        if role := _role(graph, copies[candidate], downstream(graph, content_inputs)):
            inferred[candidate] = role
    return inferred


def _role(graph: ir.Graph, value: ir.Value, content: set[ir.Value]) -> Role | None:
    """Return the role that an input's branch shows, or None if it shows none.

    Positions become tables that scale the content. A mask is counted, or ends in a softmax.
    """
    branch = downstream(graph, [value]) - content
    consumers = [node for node in in_order(graph) if not branch.isdisjoint(value_inputs(node))]
    branch_nodes = [node for node in consumers if node.outputs[0] in branch]
    meetings = _meetings(consumers, branch, content)
    lookups = [node.outputs[0] for node in branch_nodes if _makes_table(node, branch)]
    is_integer = value.dtype is not None and not value.dtype.is_floating_point()

    if _acts_as_positions(meetings, lookups, branch):
        if _is_one_number(value):
            return Role.PAST_LENGTH
        is_counted = any(operator(node) == "CumSum" for node in branch_nodes)
        return Role.MASK if is_counted else Role.POSITIONS

    if any(map(_applies_weights, branch_nodes)):
        return None

    if any(index in MASK_SLOTS.get(operator(node), ()) or _ends_in_softmax(node) for node, index in meetings):
        looks_like_mask = is_integer or len(value.shape or ()) in (2, 4)
        return Role.MASK if looks_like_mask and not lookups else None

    if not is_integer and len(meetings) > 1 and _all_scale_projections(graph, meetings):
        return Role.TABLES
    return None


def _meetings(consumers: list[ir.Node], branch: set[ir.Value], content: set[ir.Value]) -> list[Meeting]:
    meetings = []
    for node in consumers:
        if node.outputs[0] in content:
            meetings += [(node, index) for index, value in enumerate(node.inputs) if value in branch]
    return meetings


def _makes_table(node: ir.Node, branch: set[ir.Value]) -> bool:
    """Tell whether a node computes a cos or sin, or picks rows by indices that come from the branch."""
    if operator(node) in TRIGONOMETRY:
        return True
    return operator(node) in ("Gather", "Slice") and not branch.isdisjoint(node.inputs[1:])


def _acts_as_positions(meetings: list[Meeting], lookups: list[ir.Value], branch: set[ir.Value]) -> bool:
    """Tell whether a fused operator takes the branch as positions, or a table from it scales the content."""
    tables = set(_reached(lookups, lambda node: node.outputs[0] in branch and not _applies_weights(node)))
    for node, index in meetings:
        if index in POSITION_SLOTS.get(operator(node), ()):
            return True
        if _scales(node) and node.inputs[index] in tables:
            return True
    return False


def _all_scale_projections(graph: ir.Graph, meetings: list[Meeting]) -> bool:
    """Tell whether every meeting multiplies a value that weights have been applied to, such as q or k."""
    projected = downstream(graph, (node.outputs[0] for node in in_order(graph) if _applies_weights(node)))
    return all(_scales(node) and not projected.isdisjoint(node.inputs) for node, _ in meetings)


def _is_one_number(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) < 2 and all(dim == 1 for dim in value.shape)


def _applies_weights(node: ir.Node) -> bool:
    return bool(WEIGHTED.search(node.op_type))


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
    """Yield `values`, and all that follow from them by way of the nodes that `through` accepts."""
    pending = list(values)
    seen = set(values)
    while pending:
        value = pending.pop()
        yield value
        passed = filter(through, value.consumers())
        later = {output for node in passed for output in node.outputs} - seen

        seen |= later
        pending += later
