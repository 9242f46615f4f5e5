"""Estimates what the rounding of a file's own constants and tables may cost a layer.

A *unit* is such a relative error.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import roundoff
from rope_export.core.layer_probes import V
from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.tables.table import MAX_QUANTIZATION_ERROR
from rope_export.onnx_files.nodes import input_at, subgraphs
from rope_export.onnx_files.operator_groups import HALF_TYPES
from rope_export.runtimes.weightless.evaluator import Evaluation

# The relative error of a score in fp32: that of its sum, its norms, and a runtime's exp and tanh.
LEAST_UNIT = 2.0**-17
# An If may choose among tables that are stored in its branches.
ROUNDING = ("Cast", "CastLike", "DequantizeLinear", "If")


def units_of(cut: Cut, probe: Evaluation, weights: Collection[Slot]) -> tuple[float, float]:
    """Return the unit of the scores, and that of the values. `weights` get stand-ins, which are exact."""
    score_units = [LEAST_UNIT, *_computed_units(cut, probe)]
    value_units = [LEAST_UNIT]
    softmaxes = [attention.node for attention in cut.attentions]
    up_to_softmax = {*softmaxes, *cut.behind(value for node in softmaxes for value in node.inputs if value)}
    for slot, value in cut.constants.items():
        if slot in weights:
            continue
        reader, _ = slot
        if reader in up_to_softmax and cut.roles_at(slot) != {V}:
            score_units.extend(_stored_units(value, probe))
        else:
            value_units.extend(_stored_units(value, probe))
    return max(score_units), max(value_units)


def _computed_units(cut: Cut, probe: Evaluation) -> Iterator[float]:
    """Yield the units of what follows from the positions, whose casts and quantizers the excerpt keeps."""
    for node in cut.nodes:
        if node.outputs[0] in cut.flow.content or node.op_type not in ROUNDING:
            continue
        yield from _stored_units(node.outputs[0], probe)
        for body in subgraphs(node):
            for output in body.outputs:
                if output not in cut.flow.dependent:
                    yield from _stored_units(output, probe)


def _stored_units(value: ir.Value, probe: Evaluation) -> Iterator[float]:
    """Yield a unit for each rounding of the value, and of the constant that it is made from."""
    while True:
        dtype = ir.DataType(probe.type(value).dtype)
        node = value.producer()
        if dtype in HALF_TYPES:
            # A value acts on q and on k, so each rounding counts twice.
            yield 2 * roundoff(dtype.numpy())
        if node is None or not node.inputs or node.inputs[0] is None:
            return
        scale = input_at(node, 1) if node.op_type == "DequantizeLinear" else None
        if scale is not None and scale not in probe.flow.dependent:
            yield min(float(np.abs(probe.value(scale)).max()), MAX_QUANTIZATION_ERROR)
        if value in probe.flow.dependent:
            return
        # A constant may be stored in a narrower type than it is used in.
        value = node.inputs[0]
