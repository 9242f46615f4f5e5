"""True per-operator precision. onnxruntime on a CPU computes fp16 in fp32, which hides what a device does."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError, summary
from rope_export.runtimes.session import Session

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.BFLOAT16)


class ExactSession(Session):
    """Rounds the result of every operator to the type that the graph gives it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    def run(self, feeds: Arrays) -> Arrays:
        try:
            evaluator = ReferenceEvaluator(self._model)
            with np.errstate(all="ignore"):
                return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))
        except Exception as error:  # each operator raises whatever numpy does
            raise RunError(summary(error)) from error


class Fp16DeviceSession(ExactSession):
    """Holds every float in fp16, whatever the graph says, as an NPU does."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        model = ir.from_proto(proto)
        for graph in model.graphs():
            for value in graph.initializers.values():
                assert value.const_value is not None
                value.const_value = _narrowed(value.const_value)
            for node in graph:
                for attribute in list(node.attributes.values()):
                    del node.attributes[attribute.name]
                    node.attributes.add(_narrowed_attribute(attribute))
        super().__init__(ir.to_proto(model))

    def run(self, feeds: Arrays) -> Arrays:
        return super().run(
            {name: a if a.dtype.kind in "iub" else a.astype(np.float16) for name, a in feeds.items()}
        )


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype not in FLOAT_TYPES:
        return tensor
    with np.errstate(over="ignore"):
        return ir.tensor(tensor.numpy().astype(np.float16), name=tensor.name)


def _narrowed_attribute(attribute: ir.Attr) -> ir.Attr:
    if attribute.type == ir.AttributeType.TENSOR:
        return ir.AttrTensor(attribute.name, _narrowed(attribute.as_tensor()))
    if attribute.name in ("value_float", "value_floats"):
        return ir.AttrTensor("value", _narrowed(ir.tensor(np.array(attribute.value, np.float32))))
    if attribute.name == "to" and attribute.value in FLOAT_TYPES:
        return ir.AttrInt64("to", ir.DataType.FLOAT16)
    return attribute
