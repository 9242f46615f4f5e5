"""Candidate regions: parts of a graph that only move, scale and add the elements of one tensor."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rope_export.detect.rotations.fused import ROTARY_OPERATORS
from rope_export.onnx_files.dataflow import SHAPE_READERS, Flow, value_inputs
from rope_export.onnx_files.external_data import is_absent
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import QUANTIZERS, SCATTERS

# These keep each element at its place in memory.
VIEWS = ("Reshape", "Flatten", "Unsqueeze", "Squeeze", "Identity", "Cast", "CastLike", *QUANTIZERS)
# For each operator that only moves elements, the inputs that hold them.
MOVES = {
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherElements", "GatherND", "Transpose"), slice(1)),
    **dict.fromkeys(("Expand", "Tile"), slice(1)),
    **dict.fromkeys(SCATTERS, slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
JOINS = ("Concat", *SCATTERS, "Where")
SUMS = ("Add", "Sub", "Sum")
CONTRACTIONS = ("MatMul", "Einsum")
# What is contracted with a table has the two channels of a pair; with a signed permutation, a head.
PAIR = 2
MAX_PERMUTED = 512
MAX_NODES = 96
MAX_STARTS = 6
MAX_STEPS_DOWN = 12


@dataclass(frozen=True)
class Region:
    x: ir.Value
    y: ir.Value
    # From y back to x.
    nodes: tuple[ir.Node, ...]

    def outside_reader(self) -> str | None:
        inner = (value for node in self.nodes for value in node.outputs if value is not self.y)
        for value in inner:
            readers = [
                n for n in value.consumers() if n not in self.nodes and operator(n) not in SHAPE_READERS
            ]
            if readers or value.is_graph_output():
                return f"{value.name} is also read by {readers[0].name if readers else 'the caller'}"
        return None


def is_seed(node: ir.Node, flow: Flow) -> bool:
    """Whether the node may add up the two terms of a rotation."""
    name = operator(node)
    content = _content(node, flow)
    if name in ROTARY_OPERATORS:
        return content == [node.inputs[0]]
    if name in CONTRACTIONS:
        others = (value for value in node.inputs if value and value not in flow.content)
        return len(content) == 1 and any(_may_be_matrices(value, flow) for value in others)
    is_sum = (name in SUMS and len(content) == 2) or (name == "ReduceSum" and len(content) == 1)
    return is_sum and all(_is_scaled(value, flow) for value in content)


def regions_around(seed: ir.Node, flow: Flow) -> list[Region]:
    """Smallest first."""
    return [region for end in _ends(seed.outputs[0]) for region in _regions_ending_at(end, seed, flow)]


def _content(node: ir.Node, flow: Flow) -> list[ir.Value]:
    return [value for value in value_inputs(node) if value in flow.content]


def _may_be_matrices(value: ir.Value, flow: Flow) -> bool:
    return value in flow.dependent or (value.shape is not None and tuple(value.shape)[-2:] == (PAIR, PAIR))


def _is_scaled(value: ir.Value, flow: Flow) -> bool:
    """Whether it is a product with something other than content, perhaps moved about since."""
    for _ in range(MAX_STEPS_DOWN):
        node = value.producer()
        if node is None or not (content := _content(node, flow)):
            return False
        if operator(node) == "Mul":
            return len(content) == 1
        if operator(node) not in (*VIEWS, *MOVES, "Neg", *CONTRACTIONS) or not _is_linear(node, flow):
            return False
        value = content[0]
    return False


def _ends(total: ir.Value) -> Iterator[ir.Value]:
    """The sum, and what follows it for as long as one node alone reads the result."""
    is_expanded = False
    for _ in range(MAX_STEPS_DOWN):
        if not is_expanded:
            yield total
        readers = [
            node
            for node in total.consumers()
            if operator(node) not in SHAPE_READERS
            and node.graph is total.graph
            and total in value_inputs(node)
        ]
        if len(readers) != 1 or operator(readers[0]) not in (*VIEWS, *JOINS, "Transpose", "Expand"):
            return
        # TorchScript expands what it assigns to a slice. Any other Expand repeats heads.
        name = operator(readers[0])
        is_expanded = name == "Expand" or (is_expanded and name not in SCATTERS)
        total = readers[0].outputs[0]


def _regions_ending_at(y: ir.Value, seed: ir.Node, flow: Flow) -> list[Region]:
    """Back from y until all paths meet in one tensor, and on through whatever only moves that."""
    frontier = {y}
    nodes = list[ir.Node]()
    regions = list[Region]()
    while len(nodes) < MAX_NODES and len(regions) < MAX_STARTS:
        producers = filter(None, (value.producer() for value in frontier))
        node = max(producers, key=flow.order.__getitem__, default=None)
        if (
            node is None
            or not _is_linear(node, flow)
            or (regions and operator(node) in (*SUMS, "Mul", *ROTARY_OPERATORS))
        ):
            break
        nodes.append(node)
        frontier = frontier - set(node.outputs) | set(_content(node, flow))
        if len(frontier) == 1 and seed in nodes:
            is_scaled = any(operator(each) in ("Mul", *CONTRACTIONS, *ROTARY_OPERATORS) for each in nodes)
            if is_scaled:
                regions.append(Region(next(iter(frontier)), y, tuple(nodes)))
    return regions


def _is_linear(node: ir.Node, flow: Flow) -> bool:
    name = operator(node)
    content = _content(node, flow)
    if name in SUMS:
        return all(value in content or _is_zero(value) for value in node.inputs if value)
    if name in MOVES:
        # Where the elements go must not depend on what the inputs hold.
        steering = [value for value in node.inputs if value and value not in node.inputs[MOVES[name]]]
        return (
            flow.from_elements.isdisjoint(steering)
            and node.attributes.get_string("reduction", "none") == "none"
        )
    if name in CONTRACTIONS:
        others = [value for value in node.inputs if value and value not in flow.content]
        return len(content) == len(others) == 1 and (
            _may_be_matrices(others[0], flow) or is_permutation(others[0])
        )
    return (name == "Mul" and len(content) == 1) or (
        name in (*VIEWS, *ROTARY_OPERATORS, "Neg", "ReduceSum") and content == [node.inputs[0]]
    )


def _is_zero(value: ir.Value) -> bool:
    """As in 0 - x, for a runtime with no Neg."""
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.size == 1 and not is_absent(tensor) and not tensor.numpy().any()


def is_permutation(matrix: ir.Value) -> bool:
    """A signed one, such as swaps the channels of each pair. A weight that is stored apart is never read."""
    while (node := matrix.producer()) and operator(node) in (*VIEWS, "Transpose") and node.inputs[0]:
        matrix = node.inputs[0]
    tensor = None if matrix.is_graph_input() else ir.convenience.get_const_tensor(matrix)
    if tensor is None or len(tensor.shape) < 2 or tensor.size > MAX_PERMUTED**2:
        return False
    if tensor.shape[-1] != tensor.shape[-2] or is_absent(tensor):
        return False
    # Quantized, its zero may be another number.
    return len(np.unique(tensor.numpy().astype(np.float32))) <= 3
