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
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import SCATTERS
from rope_export.rewrite.rewiring import editor_after, redirect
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

    arrangement = _arrangement_of(x, layout, probes)
    if arrangement is None:
        raise CannotMendError(f"{operand.name} comes from a tensor whose heads and tokens are not known")
    return x, arrangement


def _arrangement_of(x: ir.Value, layout: Layout, probes: Sequence[Evaluation]) -> Arrangement | None:
    """Return which axes of x hold the batch, the heads and the tokens, if its shapes show that."""
    shapes = [(probe.shape(x), probe.step.size) for probe in probes]
    first_shape, _ = shapes[0]
    width = first_shape[-1]
    has_batch_first = all(shape[0] == size.batch for shape, size in shapes)
    if not has_batch_first or width % layout.head_dim:
        return None

    def holds_tokens(axis: int) -> bool:
        return all(shape[axis] >= size.tokens for shape, size in shapes)

    rank = len(first_shape)
    if rank == 3:
        return Arrangement((0, 2, 1), packed=True)
    if rank == 4 and holds_tokens(2):
        return Arrangement((0, 1, 2))
    if rank == 4 and holds_tokens(1):
        return Arrangement((0, 2, 1))
    return None


def _before(value: ir.Value, probe: Evaluation) -> ir.Value | None:
    """Return the value that this one is only a moved or scaled form of, if there is one."""
    node = value.producer()
    if node is None:
        return None
    content = [source for source in value_inputs(node) if source in probe.flow.content]
    # A graph input, such as the past keys, is not where the new keys come from.
    computed = [source for source in content if not source.is_graph_input()]
    is_scale = operator(node) in ("Mul", "Div") and all(
        math.prod(probe.shape(factor)) == 1 for factor in value_inputs(node) if factor not in content
    )
    is_passed = operator(node) in (*PASSED, *SCATTERS) or (is_scale and len(content) == 1)
    return computed[0] if is_passed and len(computed) == 1 else None


def idle_rotation(x: ir.Value, arrangement: Arrangement, layout: Layout) -> Rotation:
    """Put an Identity after `x`, and describe it as a rotation."""
    editor, uses = editor_after(x)
    y = editor.op("Identity", x)
    y.name = f"{x.name}.rotated"
    redirect(uses, y)

    node = y.producer()
    assert node is not None
    pattern = replace(Pattern.of(layout, "channels", ("batch", "tokens")), arrangement=arrangement)
    # The tables only say in which type to rotate.
    core = Rotation(node, pattern, (Table(x),), Region(x, y, (node,)))
    return replace(core, core=core)
