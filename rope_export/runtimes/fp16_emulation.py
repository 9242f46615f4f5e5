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
LARGEST_DIVISOR = 2**14
# An overflow is harmless, as in 1 / (1 + exp(x)), if it moves no output by more than this share of a
# channel's largest.
HARMLESS = 2**-6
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
        lowest, highest = outputs.pop(PEAKS, np.zeros((0, 2))).reshape(-1, 2).T
        # A mask is meant to be very negative, so it is the last suspect.
        suspects = [
            (peaks[at], self._watched[at])
            for peaks, sign in ((highest, 1), (lowest, -1))
            for at in np.flatnonzero(np.isfinite(peaks) & (sign * peaks >= OVERFLOW))
        ]
        if suspects and (changed := _first_changed(outputs, self._unbounded.run(feeds))):
            value, node = suspects[0]
            raise Fp16OverflowError(
                (f"{node_name(node)} reaches {value:.3g}, and fp16 ends at 65,504. That changes {changed}."),
                node,
            )
        return outputs

    @cached_property
    def _unbounded(self) -> Session:
        return self._rounding(keeps_large=True)[0]

    def _rounding(self, keeps_large: bool) -> tuple[Session, list[ir.Node]]:
        content = self._content
        is_file = isinstance(content, Path)
        model = (
            ir.load(content, "protobuf")
            if isinstance(content, Path)
            else ir.from_proto(onnx.load_from_string(content))
        )
        sort_nodes(model)
        watches_peaks = self._reports_overflow and not keeps_large
        model = as_it_runs(model)
        watched = _Rounder(model, self.narrowed, keeps_large, watches_peaks).rewrite()
        folder = Path(str(content)).resolve().parent if is_file else None
        return FrugalSession(ir.to_proto(model).SerializeToString(), folder), watched


class Fp16Device(TrueFp16):
    """Rounds every float, whatever the file says, as an NPU does."""

    narrowed = (HALF, FLOAT)


def _first_changed(outputs: Arrays, unbounded: Arrays) -> str | None:
    for name, array in outputs.items():
        if array.dtype.kind == "f" and (finite := np.isfinite(unbounded[name])).any():
            own, wanted = (
                np.atleast_2d(np.where(finite, each, 0)).astype(np.float64)
                for each in (array, unbounded[name])
            )
            # By channel, so that an outlier does not hide what it does to the others.
            largest = np.abs(wanted).reshape(-1, wanted.shape[-1]).max(axis=0)
            if not (np.abs(own - wanted) <= HARMLESS * largest.clip(np.median(largest))).all():
                return name
    return None


class _Rounder:
    """Makes every fp16 value fp32, and rounds each value of the narrowed types once, where it arises."""

    def __init__(
        self, model: ir.Model, narrowed: tuple[ir.DataType, ...], keeps_large: bool, watches_peaks: bool
    ) -> None:
        self._watches_peaks = watches_peaks
        self._graph = model.graph
        self._narrowed = narrowed
        self._keeps_large = keeps_large
        self._types = element_types(model)
        self._model = model
        self._peaks: dict[ir.Value, ir.Node] = {}

    def rewrite(self) -> list[ir.Node]:
        """Returns the nodes whose least and greatest results the output PEAKS holds."""
        names = {value: value.name for value in self._graph.outputs}
        for graph in list(self._model.graphs()):
            for node in list(graph):
                self._widen(node)
            for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
                if self._types.get(value) in self._narrowed and (readers := value.consumers()):
                    self._round(value, Editor(graph[0]), readers[0])
        for at, (value, name) in enumerate(names.items()):
            self._as_declared(at, value, name)
        if self._peaks:
            editor = Editor(self._graph[-1], after=True)
            peaks = editor.op("Concat", *self._peaks, axis=0)
            peaks.name = PEAKS
            peaks.dtype = FLOAT
            self._graph.outputs.append(peaks)
        name_apart(self._model)
        return list(self._peaks.values())[::2]

    def _widen(self, node: ir.Node) -> None:
        name = operator(node)
        if name == "Cast" and node.attributes.get_int("to") == HALF:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        if (
            name in ("Div", "Reciprocal")
            and FLOAT in self._narrowed
            and self._types.get(node.outputs[0]) in self._narrowed
        ):
            self._flush_inverse(node)
        for value in node.outputs:
            if self._types.get(value) in self._narrowed and (value.uses() or value.is_graph_output()):
                # Its type is left to the runtime, since a Constant makes fp16 out of an attribute.
                value.type = ir.TensorType(FLOAT) if name in EXACT else None
                value.shape = None
                if name not in EXACT:
                    self._round(value, Editor(node, after=True), node)
            elif self._types.get(value) == HALF:
                value.type = value.shape = None

    def _flush_inverse(self, node: ir.Node) -> None:
        """An NPU divides by way of the inverse, and takes a subnormal one for 0."""
        editor = Editor(node)
        divisor = node.inputs[-1]
        assert divisor is not None
        is_large = editor.op("Greater", editor.op("Abs", divisor), np.array(LARGEST_DIVISOR, np.float32))
        node.replace_input_with(
            len(node.inputs) - 1, editor.op("Where", is_large, np.array(np.inf, np.float32), divisor)
        )

    def _round(self, value: ir.Value, editor: Editor, blamed: ir.Node) -> None:
        uses = value.uses()
        graph = value.graph
        wide = editor.op("Cast", value, to=FLOAT)
        rounded = editor.op("Cast", editor.op("Cast", wide, to=HALF), to=FLOAT)
        if self._keeps_large:
            is_small = editor.op("Less", editor.op("Abs", wide), np.array(OVERFLOW, np.float32))
            rounded = editor.op("Where", is_small, rounded, wide)
        # A cache that attention writes in place may hold anything in its unused rows.
        elif (
            self._watches_peaks
            and graph is self._graph
            and not (blamed.op_type.endswith("Attention") and value.index())
        ):
            flat = editor.op("Reshape", wide, [-1])
            self._peaks |= {editor.op(each, flat): blamed for each in ("ReduceMin", "ReduceMax")}
        rounded.dtype = FLOAT
        for node, at in uses:
            node.replace_input_with(at, rounded)
        for at in (at for at, each in enumerate(graph.outputs if graph else ()) if each is value):
            assert isinstance(graph, ir.Graph)
            graph.outputs[at] = rounded

    def _as_declared(self, at: int, value: ir.Value, name: str | None) -> None:
        dtype = self._types.get(value)
        if dtype is not None and dtype in self._narrowed:
            if value.is_graph_input():
                self._graph.outputs[at] = value
                return
            result = Editor(self._graph[-1], after=True).op("Cast", self._graph.outputs[at], to=dtype)
            value.name = f"{name}.wide"
            result.name = name
            result.dtype = dtype
            self._graph.outputs[at] = result
