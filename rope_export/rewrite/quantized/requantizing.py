"""Takes a QDQ file's RoPE back to floats, and once it is right, quantizes it with its true ranges.

In a QDQ file, each quantized value passes through a QuantizeLinear and a DequantizeLinear: its Q/DQ pair.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.detect.rotations.regions import Region
from rope_export.detect.sites import Detection, RopeSite, detect_rope
from rope_export.detect.tables.quantizers import (
    Quantization,
    activation_quantizers,
    amplitude_bound,
    angle_nodes,
    moved_from,
    too_narrow,
)
from rope_export.detect.tables.table import Table, cone
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import QUANTIZERS
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.rewiring import redirect
from rope_export.runtimes.weightless.evaluator import Evaluation

# The operators past which onnxruntime carries a Q/DQ pair.
PROPAGATED = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
# From this opset on, onnxruntime fails to load a graph in which it has carried an int8 pair.
PROPAGATION_FAILS_FROM = 21
# A rotated channel is at most this many times the larger channel of its pair.
ROTATION_GAIN = math.sqrt(2)


class DequantizeRope(Rewrite):
    """Bypasses the RoPE's Q/DQ pairs where its tables are quantized wrongly, or everywhere if `always`."""

    work = "Taking the RoPE out of quantization"

    def __init__(self, workspace: Workspace, always: bool = False) -> None:
        super().__init__(workspace)
        self._always = always

    def rewrite(self, model: ir.Model) -> None:
        if not any(activation_quantizers(model.graph.all_nodes())):
            return
        nodes, result_bounds = self._choose_nodes(detect_rope(model, self.file.feeder))
        quantizers = list(dict.fromkeys(activation_quantizers(nodes)))
        if not quantizers:
            return

        self.workspace.quantization = Quantization.of(quantizers[0])
        inside = set(nodes)
        for node in quantizers:
            for reader in node.outputs[0].consumers():
                if reader in inside:
                    assert node.inputs[0] is not None
                    _bypass(reader.outputs[0], node.inputs[0])
        for y, bound in result_bounds.items():
            _widen_output(y, bound)
        self.observed.changed.append(
            "the RoPE was quantized anew, with the ranges that its tables have at any position"
        )

    def _choose_nodes(self, detection: Detection) -> tuple[list[ir.Node], dict[ir.Value, float]]:
        """Return the nodes that go back to floats, and the largest magnitude of each rotation's result."""
        nodes: list[ir.Node] = []
        result_bounds: dict[ir.Value, float] = {}
        for site in _running_sites(detection):
            probe = detection.probes[0]
            tables = _tables_of(site)
            has_quantized_angles = any(operator(node) in QUANTIZERS for node in angle_nodes(tables))
            if not (self._always or has_quantized_angles or too_narrow(tables, probe)):
                continue
            if has_quantized_angles:
                self.workspace.quantized_angles = True

            amplitude = amplitude_bound(tables, probe)
            nodes.extend(cone(tables))
            for region in _regions_of(site):
                nodes.extend(region.nodes)
                if of_x := _quantization_of_input(region):
                    result_bounds[region.y] = ROTATION_GAIN * amplitude * of_x.bound
        return nodes, result_bounds


class QuantizeRope(Rewrite):
    """Gives a Q/DQ pair to each float value of the tables and rotations that has none. Angles stay floats."""

    work = "Quantizing the RoPE"

    def rewrite(self, model: ir.Model) -> None:
        former = self.workspace.quantization
        if former is None:
            return
        detection = detect_rope(model, self.file.feeder)

        plan = _Plan(detection.probes[0])
        for site in _running_sites(detection):
            tables = _tables_of(site)
            amplitude = amplitude_bound(tables, detection.probes[0])
            plan.add_tables(tables, former.symmetric(amplitude))
            for region in _regions_of(site):
                if of_x := _quantization_of_input(region):
                    plan.add_rotation(region, of_x.symmetric(amplitude * of_x.bound))

        for value, quantization in plan.quantizations.items():
            _quantize(value, quantization)


class _Plan:
    """The quantization that each value is to get. It is complete before the graph changes."""

    def __init__(self, probe: Evaluation) -> None:
        self._probe = probe
        self.quantizations: dict[ir.Value, Quantization] = {}

    def add_tables(self, tables: list[Table], quantization: Quantization) -> None:
        exact = set(angle_nodes(tables))
        # What decides an index, such as longrope's choice, must stay exact too.
        results = [node.outputs[0] for node in cone(tables) if _computes(node)]
        indices = [result for result in results if not self._is_float(result)]
        exact.update(upstream(indices, inputs_of=value_inputs))

        nodes = [node for node in cone(tables) if node not in exact]
        if quantization.zero_point.itemsize == 1:
            # Angle addition in 8 bits would cost several steps, so only its results are quantized.
            producers = [table.value.producer() for table in tables]
            nodes = [node for node in producers if node is not None and node in nodes]
        for node in nodes:
            self._add_node(node, quantization, exact)

    def add_rotation(self, region: Region, products: Quantization) -> None:
        """Plan a rotation. The sum of two products gets the range that the rotation's result has."""
        result_quantizer = next(activation_quantizers(region.y.consumers()), None)
        of_result = Quantization.of(result_quantizer)
        for node in reversed(region.nodes):
            quantization = products
            if operator(node) in ("Add", "Sub"):
                quantization = of_result or products.symmetric(ROTATION_GAIN * products.bound)
            self._add_node(node, quantization, exact=set())

    def _add_node(self, node: ir.Node, usual: Quantization, exact: set[ir.Node]) -> None:
        """Plan a node's constant inputs and its results, but for those that the nodes in `exact` make."""
        if not _computes(node):
            return
        for value in filter(None, node.inputs):
            is_constant = value.is_initializer() or operator(value.producer()) == "Constant"
            if is_constant and self._lacks_pair(value, exact):
                self.quantizations[value] = usual

        # What is only moved keeps its quantization, which an NPU requires.
        of_sources = {
            self.quantizations.get(value) or Quantization.of(value.producer()) for value in moved_from(node)
        }
        kept = of_sources.pop() if len(of_sources) == 1 else None
        for value in node.outputs:
            if self._lacks_pair(value, exact):
                self.quantizations[value] = kept or usual

    def _lacks_pair(self, value: ir.Value, exact: set[ir.Node]) -> bool:
        """Tell whether the value is a float that may be quantized, and has no Q/DQ pair, made or planned."""
        producer = value.producer()
        is_quantized = operator(producer) in QUANTIZERS or any(activation_quantizers(value.consumers()))
        if not self._is_float(value) or is_quantized:
            return False
        return producer not in exact and value not in self.quantizations

    def _is_float(self, value: ir.Value) -> bool:
        return ir.DataType(self._probe.type(value).dtype).is_floating_point()


class DivideQuantized(Rewrite):
    """Replaces a quantized Reciprocal, which Qualcomm's compiler gets wrong, by Div, which it gets right."""

    work = "Replacing Reciprocal"

    def rewrite(self, model: ir.Model) -> None:
        count = 0
        for node in list(model.graph):
            x = node.inputs[0] if operator(node) == "Reciprocal" else None
            if x is None:
                continue
            if of_x := Quantization.of(x.producer()):
                editor = Editor(node)
                one = editor.constant(np.ones((), type(of_x.scale)))
                substitute(node.outputs[0], editor.op("Div", one, x))
                _quantize(one, of_x.symmetric(1))
                count += 1
        if count:
            self.observed.changed.append(f"{counted(count, 'quantized Reciprocal node')} became Div")


def quantize_moved_values(model: ir.Model) -> None:
    """Give each int8 value that is only moved its Q/DQ pair again, which changes no number.

    onnxruntime would add them itself, and from opset 21 on then fails to load its own result.
    """
    if model.opset_imports[""] < PROPAGATION_FAILS_FROM:
        return
    for node in list(model.graph):
        if operator(node) not in PROPAGATED or not node.inputs[0]:
            continue
        source = node.inputs[0].producer()
        quantization = Quantization.of(source)
        if quantization is None or operator(source) != "DequantizeLinear":
            continue
        moved = node.outputs[0]
        if isinstance(quantization.zero_point, np.int8) and not any(activation_quantizers(moved.consumers())):
            _quantize(moved, quantization)


def _running_sites(detection: Detection) -> Iterator[RopeSite]:
    """Yield the sites that run at the first probe."""
    for site in detection.sites:
        if site.runs_in(detection.probes[0]):
            yield site


def _tables_of(site: RopeSite) -> list[Table]:
    tables: list[Table] = []
    for rotation in site.rotations:
        tables.extend(rotation.tables)
    return tables or list(site.tables)


def _regions_of(site: RopeSite) -> list[Region]:
    return [rotation.region for rotation in site.rotations if rotation.region]


def _computes(node: ir.Node) -> bool:
    return operator(node) not in (*QUANTIZERS, "Constant")


def _quantization_of_input(region: Region) -> Quantization | None:
    return Quantization.of(region.x.producer())


def _bypass(dequantized: ir.Value, source: ir.Value) -> None:
    """Let what reads a Q/DQ pair's result read its source instead."""
    if dequantized.is_graph_output():
        node = dequantized.producer()
        assert node is not None
        substitute(dequantized, Editor(node).op("Identity", source))
    else:
        dequantized.replace_all_uses_with(source)


def _widen_output(y: ir.Value, bound: float) -> None:
    """Widen the Q/DQ pair after a rotation to `bound`, if no node reads its result.

    Inside a model, the range of rotated q and k is the calibration's affair, like any activation's.
    """
    for quantizer in activation_quantizers(y.consumers()):
        quantization = Quantization.of(quantizer)
        dequantizers = quantizer.outputs[0].consumers()
        if quantization is None or quantization.holds(bound):
            continue
        if any(dequantizer.outputs[0].uses() for dequantizer in dequantizers):
            continue

        scale, zero_point = _constants_of(Editor(quantizer), quantization.symmetric(bound))
        for node in (quantizer, *dequantizers):
            node.resize_inputs(3)
            node.replace_input_with(1, scale)
            node.replace_input_with(2, zero_point)


def _constants_of(editor: Editor, quantization: Quantization) -> tuple[ir.Value, ir.Value]:
    """Add and return the scale and the zero point."""
    return editor.constant(np.array(quantization.scale)), editor.constant(np.array(quantization.zero_point))


def _quantize(value: ir.Value, quantization: Quantization) -> None:
    """Put a Q/DQ pair between a value and its readers. A constant is stored as integers instead of the Q."""
    uses = value.uses()
    producer = value.producer()
    if not uses or value.graph is None:
        return
    editor = Editor(producer, after=True) if producer else Editor(value.graph[0])
    scale, zero_point = _constants_of(editor, quantization)

    def through(op_type: str, source: ir.Value) -> ir.Value:
        node = ir.node(op_type, [source, scale, zero_point], domain=quantization.domain)
        return editor.insert(node).outputs[0]

    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        integers = through("QuantizeLinear", value)
    else:
        steps = np.rint(tensor.numpy().astype(np.float64) / quantization.scale) + int(quantization.zero_point)
        integers = editor.constant(steps.astype(type(quantization.zero_point)))
    redirect(uses, through("DequantizeLinear", integers))
