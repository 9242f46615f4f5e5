"""Makes room for a rotation where q or k has none, as a node that changes nothing and can be replaced."""

import math
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from rope_export.core.layouts import Layout
from rope_export.detect.rotations.patterns import Arrangement, Pattern
from rope_export.detect.rotations.regions import Region
from rope_export.detect.rotations.search import Rotation
from rope_export.detect.tables.table import Table
from rope_export.onnx_files.dataflow import value_inputs
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import SCATTERS
from rope_export.rewrite.rotations.positions import CannotMendError
from rope_export.runtimes.weightless.evaluator import Evaluation

# A rotation that is put ahead of these still reaches the scores, and the cache on the way.
PASSED = (
    "Reshape",
    "Transpose",
    "Unsqueeze",
    "Expand",
    "Tile",
    "Identity",
    "Cast",
    "Concat",
    "TensorScatter",
)


def place_for_rotation(
    operand: ir.Value, layout: Layout, probes: Sequence[Evaluation]
) -> tuple[ir.Value, Arrangement]:
    """Return q or k as its projection or its norm leaves it, and how it is laid out there.

    Raises:
        CannotMendError: It has no known layout.
    """
    x = operand
    while earlier := _before(x, probes[0]):
        x = earlier
    shapes = [(probe.shape(x), probe.step.size) for probe in probes]
    rank = len(shapes[0][0])
    width = shapes[0][0][-1]
    if all(shape[0] == size.batch for shape, size in shapes) and not width % layout.head_dim:
        if rank == 3:
            return x, Arrangement((0, 2, 1), packed=True)
        for axis, arrangement in ((2, Arrangement((0, 1, 2))), (1, Arrangement((0, 2, 1)))):
            if rank == 4 and all(shape[axis] >= size.tokens for shape, size in shapes):
                return x, arrangement
    raise CannotMendError(f"{operand.name} comes from a tensor whose heads and tokens are not known")


def _before(value: ir.Value, probe: Evaluation) -> ir.Value | None:
    node = value.producer()
    if node is None:
        return None
    content = [each for each in value_inputs(node) if each in probe.flow.content]
    new = [each for each in content if not each.is_graph_input()]
    is_scale = operator(node) in ("Mul", "Div") and all(
        math.prod(probe.shape(each)) == 1 for each in value_inputs(node) if each not in content
    )
    is_passed = operator(node) in (*PASSED, *SCATTERS) or (is_scale and len(content) == 1)
    return new[0] if is_passed and len(new) == 1 else None


def idle_rotation(x: ir.Value, arrangement: Arrangement, layout: Layout) -> Rotation:
    """Put an Identity after `x`, and describe it as a rotation."""
    producer = x.producer()
    readers = list(x.uses())
    assert producer is not None
    y = Editor(producer, after=True).op("Identity", x)
    y.name = f"{x.name}.rotated"
    for reader, index in readers:
        reader.replace_input_with(index, y)
    node = y.producer()
    assert node is not None
    pattern = replace(Pattern.of(layout, "channels", ("batch", "tokens")), arrangement=arrangement)
    # The tables only say in which type to rotate.
    core = Rotation(node, pattern, (Table(x),), Region(x, y, (node,)))
    return replace(core, core=core)
