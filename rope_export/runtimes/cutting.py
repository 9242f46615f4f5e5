"""Runs a part of a graph on its own, to see values that the file does not return."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from rope_export.core.dtypes import Arrays
from rope_export.onnx_files.dataflow import upstream
from rope_export.onnx_files.nodes import fed_inputs, fixed_lengths, read_by
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.ort import FrugalSession
from rope_export.runtimes.session import Session

Values = dict[ir.Value, np.ndarray]


class Cut:
    """From the values in `examples`, which give their types, to `outputs` and to the shapes of `measured`."""

    def __init__(
        self,
        source: OpenModel,
        examples: Mapping[ir.Value, np.ndarray],
        outputs: Iterable[ir.Value],
        measured: Iterable[ir.Value] = (),
    ) -> None:
        self._taps = [("Identity", value) for value in dict.fromkeys(outputs)]
        self._taps += [("Shape", value) for value in dict.fromkeys(measured)]
        tapped, model = [value for _, value in self._taps], source.model
        nodes = upstream(tapped, examples)
        read = dict.fromkeys([*tapped, *(value for node in nodes for value in read_by(node))])
        self._inputs = [value for value in read if value in examples]
        graph = onnx.GraphProto(name="cut", node=map(ir.serde.serialize_node, nodes))
        for value in self._inputs:
            number_type = helper.np_dtype_to_tensor_dtype(examples[value].dtype)
            # With no rank, onnxruntime infers a Shape of no elements, and refuses a Resize that reads it.
            shape: list[int | None] = [None] * examples[value].ndim
            if value.is_graph_input() and value.shape is not None:
                shape = list(fixed_lengths(value))
            graph.input.append(helper.make_tensor_value_info(str(value.name), number_type, shape))
        for value in read:
            if value.is_initializer() and value.graph is model.graph and value not in examples:
                assert value.const_value is not None
                graph.initializer.append(ir.serde.serialize_tensor(value.const_value))
                graph.initializer[-1].name = str(value.name)
        for index, (operator, value) in enumerate(self._taps):
            graph.node.append(helper.make_node(operator, [str(value.name)], [f"rope_export.tap{index}"]))
            graph.output.add(name=f"rope_export.tap{index}")
        proto = helper.make_model(
            graph,
            ir_version=max(model.ir_version, 4),
            opset_imports=[helper.make_opsetid(*entry) for entry in model.opset_imports.items()],
            functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
        )
        self._session = FrugalSession(proto.SerializeToString(), source.folder)

    def run(self, values: Mapping[ir.Value, np.ndarray]) -> tuple[Values, Values]:
        """The outputs, and the shapes."""
        results: dict[str, Values] = {"Identity": {}, "Shape": {}}
        arrays = self._session.run({str(value.name): values[value] for value in self._inputs}).values()
        for (operator, value), array in zip(self._taps, arrays, strict=True):
            results[operator][value] = array
        return results["Identity"], results["Shape"]


def watch(
    source: OpenModel, feeds: list[Arrays], outputs: Iterable[ir.Value], measured: Iterable[ir.Value] = ()
) -> list[tuple[Values, Values]]:
    """Inner values and shapes, for each set of the model's own inputs."""
    given = [{value: each[str(value.name)] for value in fed_inputs(source.model)} for each in feeds]
    cut = Cut(source, given[0], outputs, measured)
    return [cut.run(values) for values in given]


def whole_session(source: OpenModel) -> Session:
    return FrugalSession(ir.to_proto(source.model).SerializeToString(), source.folder)
