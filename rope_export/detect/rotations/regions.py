"""Finds the parts of a graph that may be rotations.

A seed is a node that may add up the two terms of a rotation, `x * cos` and `swapped(x) * sin`. A region is a
group of nodes around a seed that only move, scale and add the elements of one tensor x, and give a tensor y.
"""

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
# A signed permutation holds only -1, 0 and 1.
PERMUTATION_VALUES = 3
# These limit the search: the nodes of a region, the regions with one y, and the steps away from a seed.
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
        """Return a phrase that names an inner value which is also read outside the region, if any is."""
        for node in self.nodes:
            for value in node.outputs:
                if value is self.y:
                    continue
                for reader in value.consumers():
                    if reader not in self.nodes and operator(reader) not in SHAPE_READERS:
                        return f"{value.name} is also read by {reader.name}"
                if value.is_graph_output():
                    return f"{value.name} is also read by the caller"
        return None


def is_seed(node: ir.Node, flow: Flow) -> bool:
    """Tell whether the node may add up the two terms of a rotation."""
    name = operator(node)
    content = content_inputs(node, flow)
    if name in ROTARY_OPERATORS:
        return content == [node.inputs[0]]
    if name in CONTRACTIONS:
        others = (value for value in node.inputs if value and value not in flow.content)
        return len(content) == 1 and any(_may_be_matrices(value, flow) for value in others)
    is_sum = (name in SUMS and len(content) == 2) or (name == "ReduceSum" and len(content) == 1)
    return is_sum and all(_is_scaled(value, flow) for value in content)


def regions_around(seed: ir.Node, flow: Flow) -> list[Region]:
    """Return the regions that hold the seed, smallest first."""
    regions = []
    for end in _ends(seed.outputs[0]):
        regions += _regions_ending_at(end, seed, flow)
    return regions


def content_inputs(node: ir.Node, flow: Flow) -> list[ir.Value]:
    """Return the node's inputs that depend on the elements of tokens, pixels or activations."""
    return [value for value in value_inputs(node) if value in flow.content]


def _may_be_matrices(value: ir.Value, flow: Flow) -> bool:
    """Tell whether the value may hold a 2 × 2 rotation matrix for each pair."""
    return value in flow.dependent or (value.shape is not None and tuple(value.shape)[-2:] == (PAIR, PAIR))


def _is_scaled(value: ir.Value, flow: Flow) -> bool:
    """Tell whether the value is a product with something other than content, perhaps moved about since."""
    for _ in range(MAX_STEPS_DOWN):
        node = value.producer()
        if node is None:
            return False
        content = content_inputs(node, flow)
        if not content:
            return False
        if operator(node) == "Mul":
            return len(content) == 1
        if operator(node) not in (*VIEWS, *MOVES, "Neg", *CONTRACTIONS) or not _is_linear(node, flow):
            return False
        value = content[0]
    return False


def _ends(value: ir.Value) -> Iterator[ir.Value]:
    """Yield each possible y: a seed's sum, and what follows it for as long as one node alone reads that."""
    is_expanded = False
    for _ in range(MAX_STEPS_DOWN):
        if not is_expanded:
            yield value
        readers = [
            node for node in value.consumers() if node.graph is value.graph and value in value_inputs(node)
        ]
        if len(readers) != 1:
            return
        name = operator(readers[0])
        if name not in (*VIEWS, *JOINS, "Transpose", "Expand"):
            return

        # TorchScript expands what it assigns to a slice. Any other Expand repeats heads.
        if name == "Expand":
            is_expanded = True
        elif name in SCATTERS:
            is_expanded = False
        value = readers[0].outputs[0]


def _regions_ending_at(y: ir.Value, seed: ir.Node, flow: Flow) -> list[Region]:
    """Return the regions that end at y, smallest first.

    The walk goes back from y until all paths meet in one tensor, and on through whatever only moves that.
    """
    frontier = {y}
    nodes = list[ir.Node]()
    regions = list[Region]()
    while len(nodes) < MAX_NODES and len(regions) < MAX_STARTS:
        producers = filter(None, (value.producer() for value in frontier))
        latest = max(producers, key=flow.order.__getitem__, default=None)
        if latest is None or not _is_linear(latest, flow):
            break
        if regions and operator(latest) in (*SUMS, "Mul", *ROTARY_OPERATORS):
            break

        nodes.append(latest)
        frontier.difference_update(latest.outputs)
        frontier.update(content_inputs(latest, flow))
        if len(frontier) == 1 and seed in nodes:
            is_scaled = any(operator(node) in ("Mul", *CONTRACTIONS, *ROTARY_OPERATORS) for node in nodes)
            if is_scaled:
                [x] = frontier
                regions.append(Region(x, y, tuple(nodes)))
    return regions


def _is_linear(node: ir.Node, flow: Flow) -> bool:
    """Tell whether the node only moves, scales or adds the elements of its content."""
    name = operator(node)
    content = content_inputs(node, flow)
    if name in SUMS:
        return all(value in content or _is_zero(value) for value in node.inputs if value)
    if name in MOVES:
        # Where the elements go must not depend on what the inputs hold.
        steering = [value for value in node.inputs if value and value not in node.inputs[MOVES[name]]]
        if not flow.from_elements.isdisjoint(steering):
            return False
        return node.attributes.get_string("reduction", "none") == "none"
    if name in CONTRACTIONS:
        matrices = [value for value in node.inputs if value and value not in flow.content]
        if len(content) != 1 or len(matrices) != 1:
            return False
        return _may_be_matrices(matrices[0], flow) or is_permutation(matrices[0])
    if name == "Mul":
        return len(content) == 1
    return name in (*VIEWS, *ROTARY_OPERATORS, "Neg", "ReduceSum") and content == [node.inputs[0]]


def _is_zero(value: ir.Value) -> bool:
    """Tell whether the value is a constant zero, as in 0 - x for a runtime with no Neg."""
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.size == 1 and not is_absent(tensor) and not tensor.numpy().any()


def is_permutation(matrix: ir.Value) -> bool:
    """Tell whether the matrix looks like a signed permutation, such as swaps the channels of each pair.

    A weight that is stored apart is never read.
    """
    while (node := matrix.producer()) and operator(node) in (*VIEWS, "Transpose") and node.inputs[0]:
        matrix = node.inputs[0]

    tensor = None if matrix.is_graph_input() else ir.convenience.get_const_tensor(matrix)
    if tensor is None or len(tensor.shape) < 2 or tensor.size > MAX_PERMUTED**2:
        return False
    if tensor.shape[-1] != tensor.shape[-2] or is_absent(tensor):
        return False
    # Quantized, its zero may be another number.
    return len(np.unique(tensor.numpy().astype(np.float32))) <= PERMUTATION_VALUES
