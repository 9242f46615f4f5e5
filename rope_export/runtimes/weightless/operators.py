"""One node at a time, on onnx's reference operators, which round each result to the type that it has."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from rope_export.core.errors import RunError, summary
from rope_export.onnx_files.nodes import operator

# onnx has no code for their first versions. This one has the 16-bit integers of onnxruntime's own, too.
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
QUANTIZERS_OPSET = 21
INDEXING = ("GatherElements", "GatherND", "ScatterElements", "ScatterND")


def form_of(node: ir.Node) -> Hashable:
    """The same for nodes that compute the same from the same inputs."""
    attributes = tuple(sorted((name, _plain(attribute.value)) for name, attribute in node.attributes.items()))
    return operator(node), attributes, tuple(value is None for value in node.inputs), len(node.outputs)


def _plain(value: object) -> Hashable:
    if isinstance(value, ir.TensorProtocol):
        return value.dtype, value.shape.numpy(), value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str | bytes) else id(value)


def bare_proto(node: ir.Node) -> onnx.NodeProto:
    """With inputs named i0, i1 and so on, and outputs o0, o1."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"i{index}" for index, value in enumerate(node.inputs))
    proto.output.extend(f"o{index}" for index in range(len(node.outputs)))
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return proto


def _indexed(node: ir.Node, inputs: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """onnx has these as Python loops over the elements, which take minutes on a long table."""
    name = operator(node)
    attributes = node.attributes
    if (
        name not in INDEXING
        or attributes.get_int("batch_dims")
        or attributes.get_string("reduction", "none") != "none"
    ):
        return None
    data, indices, *updates = map(np.asarray, inputs)
    if name.endswith("ND"):
        where = list(np.moveaxis(indices, -1, 0))
    else:
        where = list(np.indices(indices.shape, sparse=True))
        where[attributes.get_int("axis", 0)] = indices
    if not updates:
        return np.asarray(data[tuple(where)])
    result = data.copy()
    result[tuple(where)] = updates[0]
    return result


class Operators:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = dict(opsets)
        self._by_node: dict[ir.Node, ReferenceEvaluator] = {}
        self._by_form: dict[Hashable, ReferenceEvaluator] = {}

    def run(self, node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        try:
            if (result := _indexed(node, inputs)) is not None:
                return [result]
            if node not in self._by_node:
                form = form_of(node)
                self._by_node[node] = self._by_form[form] = self._by_form.get(form) or self._evaluator(node)
            feeds = {f"i{index}": array for index, array in enumerate(inputs) if array is not None}
            with np.errstate(all="ignore"):
                return [np.asarray(each) for each in self._by_node[node].run(None, feeds)]
        except MemoryError:
            raise
        except Exception as error:  # each operator raises whatever numpy does
            raise RunError(
                f"{operator(node)} {node.name or ''}: {summary(error.__cause__ or error)}"
            ) from error

    def _evaluator(self, node: ir.Node) -> ReferenceEvaluator:
        proto = bare_proto(node)
        opsets = self._opsets
        if node.op_type in QUANTIZERS:
            proto.domain = ""
            opsets = {"": max(QUANTIZERS_OPSET, opsets[""])}
        # Given a lone node, onnx takes its newest opset, in which some attributes have become inputs.
        inputs = [onnx.ValueInfoProto(name=name) for name in proto.input if name]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
        return ReferenceEvaluator(onnx.helper.make_graph([proto], "node", inputs, outputs), opsets=opsets)


class StretchingOperators(Operators):
    """Reshape and Expand, whose constant shapes count a fixed number of tokens, take any multiple of it."""

    def __init__(self, opsets: Mapping[str, int], tokens: int) -> None:
        super().__init__(opsets)
        self._tokens = tokens

    def run(self, node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        if operator(node) in ("Reshape", "Expand") and inputs[0] is not None and inputs[1] is not None:
            x = inputs[0]
            shape = inputs[1].copy()
            axes = np.flatnonzero(shape == self._tokens)
            if operator(node) == "Expand":
                lengths = np.array(
                    [*[1] * (len(shape) - x.ndim), *x.shape][-len(shape) :] if len(shape) else []
                )
                shape[axes[lengths[axes] > 1]] = 1
            elif len(axes) and (shape > 0).all() and shape.prod() != x.size:
                # The last axis may be that of the columns, and as long by chance.
                shape[
                    axes[-2]
                    if len(axes) > 1 and axes[-1] == len(shape) - 1 and x.dtype.kind != "i"
                    else axes[-1]
                ] = -1
            inputs = [x, shape]
        return super().run(node, inputs)
