"""Candidate regions: parts of a graph that only move, scale and add the elements of one tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from rope_export.onnx_files.dataflow import SHAPE_READERS, Flow
from rope_export.onnx_files.nodes import operator

VIEWS = ("Reshape", "Flatten", "Unsqueeze", "Squeeze", "Identity")
MOVES = (*VIEWS, "Slice", "Split", "Gather", "Concat", "Transpose", "Neg", "MatMul")
SUMS = ("Add", "Sub")
FUSED = "RotaryEmbedding"
MAX_NODES = 48
MAX_STEPS_DOWN = 5


@dataclass(frozen=True)
class Region:
    x: ir.Value
    y: ir.Value
    nodes: frozenset[ir.Node]
    # What scales x's elements; and everything that the region reads beside x, those included.
    tables: tuple[ir.Value, ...]
    operands: tuple[ir.Value, ...]
    # The values that the nodes read as x.
    copies: tuple[ir.Value, ...]

    @property
    def is_fused(self) -> bool:
        return [operator(node) for node in self.nodes] == [FUSED]

    def fed(self, x: np.ndarray) -> dict[ir.Value, np.ndarray]:
        return dict.fromkeys((self.x, *self.copies), x)

    def outside_reader(self) -> str | None:
        inner = (value for node in self.nodes for value in node.outputs if value is not self.y)
        for value in sorted(inner, key=lambda value: str(value.name)):
            readers = [
                n for n in value.consumers() if n not in self.nodes and operator(n) not in SHAPE_READERS
            ]
            if readers or value.is_graph_output():
                return f"{value.name} is also read by {readers[0].name if readers else 'the caller'}"
        return None


def candidates(graph: ir.Graph, flow: Flow) -> Iterator[tuple[ir.Node, list[Region]]]:
    """For each sum of two scaled tensors, the regions around it, largest first."""
    for node in graph:
        if operator(node) == FUSED and not any(node.inputs[3:]):
            yield node, _regions_ending_at(node.outputs[0], flow)
        elif operator(node) in SUMS and all(_is_scaled(value, flow) for value in node.inputs):
            yield node, [region for end in _ends(node.outputs[0]) for region in _regions_ending_at(end, flow)]


def _ends(total: ir.Value) -> list[ir.Value]:
    """Those after the most joins come first. A view only serves to flatten pairs, so it comes after."""
    ends = [total]
    while len(ends) <= MAX_STEPS_DOWN and (step := _next_step(ends[-1])):
        ends.append(step)
    joins = dict(zip(ends, accumulate(int(_operator(end) == "Concat") for end in ends), strict=True))
    return sorted(ends, key=lambda end: -joins[end])


def _operator(value: ir.Value) -> str | None:
    node = value.producer()
    return operator(node) if node else None


def _is_scaled(value: ir.Value | None, flow: Flow) -> bool:
    node = value.producer() if value else None
    if node and operator(node) == "Neg":
        node = node.inputs[0].producer() if node.inputs[0] else None
    return node is not None and operator(node) == "Mul" and sum(v in flow.content for v in node.inputs) == 1


def _next_step(value: ir.Value) -> ir.Value | None:
    readers = [node for node in value.consumers() if operator(node) not in SHAPE_READERS]
    return readers[0].outputs[0] if len(readers) == 1 and operator(readers[0]) in (*VIEWS, "Concat") else None


def _regions_ending_at(y: ir.Value, flow: Flow) -> list[Region]:
    """Back from y until all paths meet in one tensor, and then through a view of that tensor."""
    frontier, nodes, regions = {y}, list[ir.Node](), list[Region]()
    while len(nodes) < MAX_NODES and len(regions) < 2:
        producers = [value.producer() for value in frontier]
        node = max(filter(None, producers), key=flow.order.__getitem__, default=None)
        if node is None or (regions and operator(node) not in VIEWS) or not _is_linear(node, flow):
            break
        nodes.append(node)
        read = [value for value in node.inputs if value is not None and value in flow.content]
        frontier = frontier - set(node.outputs) | {flow.same.get(value, value) for value in read}
        scalers = [node for node in nodes if operator(node) in ("Mul", FUSED)]
        if len(frontier) == 1 and scalers:
            [x] = frontier
            copies = {
                value for node in nodes for value in node.inputs if value and flow.same.get(value, value) is x
            }
            others = _others(scalers, flow), _others(nodes, flow)
            regions.append(Region(x, y, frozenset(nodes), *others, tuple(copies)))
    return regions


def _is_linear(node: ir.Node, flow: Flow) -> bool:
    content = [value in flow.content for value in node.inputs]
    if operator(node) in (*SUMS, "Concat"):
        return all(content)
    if operator(node) == "MatMul" and not _is_small_square(node.inputs[1]):
        return False
    return (
        operator(node) in (*MOVES, "Mul", FUSED)
        and sum(content) == 1
        and (content[0] or operator(node) == "Mul")
    )


def _is_small_square(matrix: ir.Value | None) -> bool:
    """Such as a signed permutation, which swaps adjacent channels."""
    tensor = ir.convenience.get_const_tensor(matrix) if matrix else None
    if tensor is None or len(tensor.shape) < 2:
        return False
    rows, columns = tensor.shape.numpy()[-2:]
    return rows == columns and tensor.size == rows * columns <= 2**16


def _others(nodes: list[ir.Node], flow: Flow) -> tuple[ir.Value, ...]:
    return tuple(
        {value: None for node in nodes for value in node.inputs if value and value not in flow.content}
    )
