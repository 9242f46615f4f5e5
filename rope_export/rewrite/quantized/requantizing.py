"""A QDQ file's RoPE is taken back to floats, and once it is right, quantized with its true ranges."""

import math

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.detect.rotations.regions import Region
from rope_export.detect.sites import Detection, detect_rope
from rope_export.detect.tables.quantizers import (
    Quantization,
    activation_quantizers,
    amplitude_bound,
    angle_nodes,
    moved_from,
    too_narrow,
)
from rope_export.detect.tables.table import cone
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import QUANTIZERS
from rope_export.rewrite.base import Rewrite, Workspace

# The operators past which onnxruntime carries a Q/DQ pair.
PROPAGATED = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")


class DequantizeRope(Rewrite):
    """Only where the tables are quantized wrongly, or `always`."""

    work = "Taking the RoPE out of quantization"

    def __init__(self, workspace: Workspace, always: bool = False) -> None:
        super().__init__(workspace)
        self._always = always

    def rewrite(self, model: ir.Model) -> None:
        if not any(activation_quantizers(model.graph.all_nodes())):
            return
        found = detect_rope(model, self.file.feeder)
        workspace = self.workspace
        nodes = list[ir.Node]()
        results = dict[ir.Value, float]()
        for site in (each for each in found.sites if each.runs_in(found.probes[0])):
            tables = [table for rotation in site.rotations for table in rotation.tables] or list(site.tables)
            has_angles = any(operator(node) in QUANTIZERS for node in angle_nodes(tables))
            if not (self._always or has_angles or too_narrow(tables, found.probes[0])):
                continue
            workspace.quantized_angles |= has_angles
            regions = [rotation.region for rotation in site.rotations if rotation.region]
            amplitude = amplitude_bound(tables, found.probes[0])
            nodes += [*cone(tables), *(node for region in regions for node in region.nodes)]
            results |= {
                region.y: math.sqrt(2) * amplitude * x.bound for region in regions if (x := _of_input(region))
            }
        quantizers = list(dict.fromkeys(activation_quantizers(nodes)))
        if not quantizers:
            return
        workspace.quantization = Quantization.of(quantizers[0])
        inside = set(nodes)
        for node in quantizers:
            for reader in (consumer for consumer in node.outputs[0].consumers() if consumer in inside):
                assert node.inputs[0] is not None
                _bypass(reader.outputs[0], node.inputs[0])
        for y, bound in results.items():
            _widen_output(y, bound)
        self.observed.changed.append(
            "the RoPE was quantized anew, with the ranges that its tables have at any position"
        )


class QuantizeRope(Rewrite):
    """Every float value of the tables and the rotations that has no Q/DQ gets one. Angles stay floats."""

    work = "Quantizing the RoPE"

    def rewrite(self, model: ir.Model) -> None:
        if (like := self.workspace.quantization) is None:
            return
        found = detect_rope(model, self.file.feeder)
        plan: dict[ir.Value, Quantization] = {}
        for site in (each for each in found.sites if each.runs_in(found.probes[0])):
            tables = [table for rotation in site.rotations for table in rotation.tables] or list(site.tables)
            amplitude = amplitude_bound(tables, found.probes[0])
            angles = set(angle_nodes(tables))
            # What decides an index, such as longrope's choice, must stay exact too.
            results = (
                node.outputs[0] for node in cone(tables) if operator(node) not in (*QUANTIZERS, "Constant")
            )
            angles.update(
                upstream(
                    [result for result in results if not _is_float(found, result)], inputs_of=value_inputs
                )
            )
            nodes = [node for node in cone(tables) if node not in angles]
            if like.zero_point.itemsize == 1:
                # Angle addition in 8 bits would cost several steps, so only its results are quantized.
                nodes = [node for table in tables if (node := table.value.producer()) and node in nodes]
            _plan(
                plan,
                found,
                nodes,
                like.symmetric(amplitude),
                angles,
            )
            for region in (rotation.region for rotation in site.rotations if rotation.region):
                if x := _of_input(region):
                    _plan_rotation(plan, found, region, x.symmetric(amplitude * x.bound))
        for value, quantization in plan.items():
            _quantize(value, quantization)


class DivideQuantized(Rewrite):
    """Qualcomm's compiler gets a quantized Reciprocal wrong, and a quantized Div right."""

    work = "Replacing Reciprocal"

    def rewrite(self, model: ir.Model) -> None:
        count = 0
        for node in [each for each in model.graph if operator(each) == "Reciprocal"]:
            if (x := node.inputs[0]) and (own := Quantization.of(x.producer())):
                editor = Editor(node)
                count = count + 1
                one = editor.constant(np.ones((), type(own.scale)))
                substitute(node.outputs[0], editor.op("Div", one, x))
                _quantize(one, own.symmetric(1))
        if count:
            self.observed.changed.append(f"{counted(count, 'quantized Reciprocal node')} became Div")


def quantize_moved_values(model: ir.Model) -> None:
    """An int8 value that is only moved gets its Q/DQ again, which changes no number.

    onnxruntime would add them itself, and from opset 21 on then fails to load its own result.
    """
    if model.opset_imports[""] >= 21:
        for node in list(model.graph):
            source = node.inputs[0].producer() if operator(node) in PROPAGATED and node.inputs[0] else None
            own = Quantization.of(source)
            moved = node.outputs[0]
            is_int8 = own and operator(source) == "DequantizeLinear" and isinstance(own.zero_point, np.int8)
            if own and is_int8 and not any(activation_quantizers(moved.consumers())):
                _quantize(moved, own)


def _is_float(found: Detection, value: ir.Value) -> bool:
    return ir.DataType(found.probes[0].type(value).dtype).is_floating_point()


def _of_input(region: Region) -> Quantization | None:
    return Quantization.of(region.x.producer())


def _bypass(dequantized: ir.Value, source: ir.Value) -> None:
    if dequantized.is_graph_output():
        node = dequantized.producer()
        assert node is not None
        substitute(dequantized, Editor(node).op("Identity", source))
    else:
        dequantized.replace_all_uses_with(source)


def _widen_output(y: ir.Value, bound: float) -> None:
    """Inside a model, the range of rotated q and k is the calibration's affair, like any activation's."""
    for node in activation_quantizers(y.consumers()):
        own = Quantization.of(node)
        readers = node.outputs[0].consumers()
        if own and not own.holds(bound) and not any(reader.outputs[0].uses() for reader in readers):
            wider = own.symmetric(bound)
            editor = Editor(node)
            constants = [editor.constant(np.array(each)) for each in (wider.scale, wider.zero_point)]
            for each in (node, *readers):
                each.resize_inputs(3)
                each.replace_input_with(1, constants[0])
                each.replace_input_with(2, constants[1])


def _plan(
    plan: dict[ir.Value, Quantization],
    found: Detection,
    nodes: list[ir.Node],
    usual: Quantization,
    skipped: set[ir.Node],
) -> None:
    """What is only moved keeps its quantization, which an NPU requires."""

    def is_bare(value: ir.Value) -> bool:
        is_quantized = operator(value.producer()) in QUANTIZERS or any(
            activation_quantizers(value.consumers())
        )
        return (
            _is_float(found, value)
            and not is_quantized
            and value.producer() not in skipped
            and value not in plan
        )

    for node in (each for each in nodes if operator(each) not in (*QUANTIZERS, "Constant")):
        for value in filter(None, node.inputs):
            if (value.is_initializer() or operator(value.producer()) == "Constant") and is_bare(value):
                plan[value] = usual
        before = {plan.get(value) or Quantization.of(value.producer()) for value in moved_from(node)}
        kept = before.pop() if len(before) == 1 else None
        plan |= {value: kept or usual for value in node.outputs if is_bare(value)}


def _plan_rotation(
    plan: dict[ir.Value, Quantization], found: Detection, region: Region, products: Quantization
) -> None:
    """The sum of two products gets the range that the rotation's result has."""
    result = next(map(Quantization.of, activation_quantizers(region.y.consumers())), None)
    for node in reversed(region.nodes):
        is_sum = operator(node) in ("Add", "Sub")
        _plan(
            plan,
            found,
            [node],
            (result or products.symmetric(math.sqrt(2) * products.bound)) if is_sum else products,
            set(),
        )


def _quantize(value: ir.Value, quantization: Quantization) -> None:
    uses = value.uses()
    producer = value.producer()
    if not uses or value.graph is None:
        return
    editor = Editor(producer, after=True) if producer else Editor(value.graph[0])
    scale, zero = (editor.constant(np.array(each)) for each in (quantization.scale, quantization.zero_point))

    def through(name: str, source: ir.Value) -> ir.Value:
        return editor.insert(ir.node(name, [source, scale, zero], domain=quantization.domain)).outputs[0]

    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        whole = through("QuantizeLinear", value)
    else:
        steps = np.rint(tensor.numpy().astype(np.float64) / quantization.scale) + int(quantization.zero_point)
        whole = editor.constant(steps.astype(type(quantization.zero_point)))
    result = through("DequantizeLinear", whole)
    for node, at in uses:
        node.replace_input_with(at, result)
