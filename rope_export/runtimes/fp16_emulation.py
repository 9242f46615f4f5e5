"""Runs a graph as a device would in fp16: each operator runs in fp32, and its result is then rounded.

onnxruntime's CPU computes fp16 in fp32 throughout, which hides what a device does.
"""

from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import Fp16OverflowError
from rope_export.onnx_files.editing import Editor, name_apart
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.precision import MOVES, element_types
from rope_export.onnx_files.reading import sort_nodes
from rope_export.runtimes.ort import FrugalSession
from rope_export.runtimes.session import Content, Session
from rope_export.verdict.findings import node_name

FLOAT = ir.DataType.FLOAT
HALF = ir.DataType.FLOAT16
# From here on, a number rounds to infinity.
OVERFLOW = 65520.0
# The inverse of a larger number is subnormal in fp16.
LARGEST_DIVISOR = 2**14
# An overflow is harmless, as in 1 / (1 + exp(x)), if it moves no output by more than this share of a
# channel's largest.
HARMLESS = 2**-6
# The name of an added output, which holds the least and the greatest result of each watched node.
PEAKS = "rope_export.peaks"
# Their results are elements of their inputs, or constants.
EXACT = (*(name for name in MOVES if "Cast" not in name), "Where", "Neg", "Abs", "Relu", "Max", "Min", "If")


class TrueFp16(Session):
    """Rounds what the file has in fp16. Raises Fp16OverflowError where that changes an output."""

    narrowed: tuple[ir.DataType, ...] = (HALF,)

    def __init__(self, content: Content, reports_overflow: bool = True) -> None:
        """Load the graph. Without `reports_overflow`, an overflow only shows as Inf or NaN in the outputs."""
        self._content = content
        self._reports_overflow = reports_overflow
        self._session, self._watched = self._rounding(keeps_large=False)

    def run(self, feeds: Arrays) -> Arrays:
        outputs = self._session.run(feeds)
        overflows = self._overflows(outputs.pop(PEAKS, np.zeros((0, 2))))
        if not overflows:
            return outputs

        changed = _first_changed(outputs, self._unbounded.run(feeds))
        if changed:
            value, node = overflows[0]
            raise Fp16OverflowError(
                f"{node_name(node)} reaches {value:.3g}, and fp16 ends at 65,504. That changes {changed}.",
                node,
            )
        return outputs

    def _overflows(self, peaks: np.ndarray) -> list[tuple[float, ir.Node]]:
        """Return each peak that fp16 cannot hold with its node, the likeliest cause first."""
        lowest, highest = peaks.reshape(-1, 2).T
        too_high = np.flatnonzero(np.isfinite(highest) & (highest >= OVERFLOW))
        too_low = np.flatnonzero(np.isfinite(lowest) & (lowest <= -OVERFLOW))
        # A mask is meant to be very negative, so it is the last suspect.
        overflows = [(highest[index], self._watched[index]) for index in too_high]
        overflows += [(lowest[index], self._watched[index]) for index in too_low]
        return overflows

    @cached_property
    def _unbounded(self) -> Session:
        """Return a session that rounds in the same way, but in which nothing overflows."""
        return self._rounding(keeps_large=True)[0]

    def _rounding(self, keeps_large: bool) -> tuple[Session, list[ir.Node]]:
        """Load the graph with its roundings added. Return the session, and the nodes that PEAKS watches."""
        content = self._content
        if isinstance(content, Path):
            model = ir.load(content, "protobuf")
            folder = content.resolve().parent
        else:
            model = ir.from_proto(onnx.load_from_string(content))
            folder = None
        sort_nodes(model)
        model = as_it_runs(model)

        watches_peaks = self._reports_overflow and not keeps_large
        watched = _Rounder(model, self.narrowed, keeps_large, watches_peaks).rewrite()
        return FrugalSession(ir.to_proto(model).SerializeToString(), folder), watched


class Fp16Device(TrueFp16):
    """Rounds every float, whatever the file says, as an NPU does."""

    narrowed = (HALF, FLOAT)


def _first_changed(outputs: Arrays, unbounded: Arrays) -> str | None:
    """Name the first output that an overflow has moved by more than is harmless."""
    for name, array in outputs.items():
        if array.dtype.kind != "f":
            continue
        finite = np.isfinite(unbounded[name])
        if not finite.any():
            continue

        actual = np.atleast_2d(np.where(finite, array, 0)).astype(np.float64)
        expected = np.atleast_2d(np.where(finite, unbounded[name], 0)).astype(np.float64)
        # Each channel has its own tolerance, so that an outlier does not hide what it does to the others.
        largest = np.abs(expected).reshape(-1, expected.shape[-1]).max(axis=0)
        tolerance = HARMLESS * largest.clip(np.median(largest))
        if not (np.abs(actual - expected) <= tolerance).all():
            return name
    return None


class _Rounder:
    """Makes every fp16 value fp32, and rounds each value of the narrowed types once, where it arises."""

    def __init__(
        self, model: ir.Model, narrowed: tuple[ir.DataType, ...], keeps_large: bool, watches_peaks: bool
    ) -> None:
        """Prepare the rewrite.

        Args:
            model: A model with no functions, which is edited in place.
            narrowed: The types whose values are rounded to fp16.
            keeps_large: Whether a number that would overflow is left unrounded.
            watches_peaks: Whether to add the output PEAKS.
        """
        self._watches_peaks = watches_peaks
        self._graph = model.graph
        self._narrowed = narrowed
        self._keeps_large = keeps_large
        self._types = element_types(model)
        self._model = model
        self._peaks: dict[ir.Value, ir.Node] = {}

    def rewrite(self) -> list[ir.Node]:
        """Edit the model, and return the nodes whose least and greatest results the output PEAKS holds."""
        output_names = {value: value.name for value in self._graph.outputs}
        for graph in list(self._model.graphs()):
            for node in list(graph):
                self._widen(node)
            self._round_inputs_and_weights(graph)

        for index, (value, name) in enumerate(output_names.items()):
            self._restore_output(index, value, name)
        if self._peaks:
            self._add_peaks_output()
        name_apart(self._model)
        # Each node is listed twice: for its least result, and for its greatest.
        return list(self._peaks.values())[::2]

    def _is_narrowed(self, value: ir.Value) -> bool:
        return self._types.get(value) in self._narrowed

    def _round_inputs_and_weights(self, graph: ir.Graph) -> None:
        # A value may be both an input and an initializer.
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
            if self._is_narrowed(value) and value.consumers():
                self._round(value, Editor(graph[0]), blamed=value.consumers()[0])

    def _add_peaks_output(self) -> None:
        editor = Editor(self._graph[-1], after=True)
        peaks = editor.op("Concat", *self._peaks, axis=0)
        peaks.name = PEAKS
        peaks.dtype = FLOAT
        self._graph.outputs.append(peaks)

    def _widen(self, node: ir.Node) -> None:
        """Make a node compute in fp32, and round its results."""
        name = operator(node)
        if name == "Cast" and node.attributes.get_int("to") == HALF:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        is_npu = FLOAT in self._narrowed
        if name in ("Div", "Reciprocal") and is_npu and self._is_narrowed(node.outputs[0]):
            self._flush_inverse(node)

        for value in node.outputs:
            if self._is_narrowed(value) and (value.uses() or value.is_graph_output()):
                # Its type is left to the runtime, since a Constant makes fp16 out of an attribute.
                value.type = ir.TensorType(FLOAT) if name in EXACT else None
                value.shape = None
                if name not in EXACT:
                    self._round(value, Editor(node, after=True), blamed=node)
            elif self._types.get(value) == HALF:
                value.type = None
                value.shape = None

    def _flush_inverse(self, node: ir.Node) -> None:
        """Turn a large divisor into infinity.

        An NPU divides by way of the inverse, and takes a subnormal inverse for 0.
        """
        editor = Editor(node)
        divisor = node.inputs[-1]
        assert divisor is not None
        is_large = editor.op("Greater", editor.op("Abs", divisor), np.array(LARGEST_DIVISOR, np.float32))
        flushed = editor.op("Where", is_large, np.array(np.inf, np.float32), divisor)
        node.replace_input_with(len(node.inputs) - 1, flushed)

    def _round(self, value: ir.Value, editor: Editor, blamed: ir.Node) -> None:
        """Make a value's readers take its rounding to fp16. An overflow is reported at the node `blamed`."""
        uses = value.uses()
        graph = value.graph
        wide = editor.op("Cast", value, to=FLOAT)
        rounded = editor.op("Cast", editor.op("Cast", wide, to=HALF), to=FLOAT)

        # A cache that attention writes in place may hold anything in its unused rows.
        is_cache = blamed.op_type.endswith("Attention") and bool(value.index())
        if self._keeps_large:
            is_small = editor.op("Less", editor.op("Abs", wide), np.array(OVERFLOW, np.float32))
            rounded = editor.op("Where", is_small, rounded, wide)
        elif self._watches_peaks and graph is self._graph and not is_cache:
            flat = editor.op("Reshape", wide, [-1])
            for reduction in ("ReduceMin", "ReduceMax"):
                self._peaks[editor.op(reduction, flat)] = blamed
        rounded.dtype = FLOAT

        for node, index in uses:
            node.replace_input_with(index, rounded)
        for index, output in enumerate(graph.outputs if graph else ()):
            if output is value:
                assert isinstance(graph, ir.Graph)
                graph.outputs[index] = rounded

    def _restore_output(self, index: int, value: ir.Value, name: str | None) -> None:
        """Give an output of the graph the name and the type that it had."""
        if not self._is_narrowed(value):
            return
        if value.is_graph_input():
            self._graph.outputs[index] = value
            return

        dtype = self._types[value]
        result = Editor(self._graph[-1], after=True).op("Cast", self._graph.outputs[index], to=dtype)
        value.name = f"{name}.wide"
        result.name = name
        result.dtype = dtype
        self._graph.outputs[index] = result
