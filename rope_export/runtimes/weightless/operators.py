"""Runs one node at a time on onnx's reference operators, which round each result to the type that it has."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from rope_export.core.errors import RunError, summary
from rope_export.onnx_files.nodes import operator

STANDARD_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# onnx has no code for their first versions. This one also has the 16-bit integers of onnxruntime's own.
STANDARD_QUANTIZERS_OPSET = 21
INDEXING = ("GatherElements", "GatherND", "ScatterElements", "ScatterND")


def form_of(node: ir.Node) -> Hashable:
    """Return a key that is equal for nodes that compute the same from the same inputs."""
    attributes = sorted((name, _hashable(attribute.value)) for name, attribute in node.attributes.items())
    omitted_inputs = tuple(value is None for value in node.inputs)
    return operator(node), tuple(attributes), omitted_inputs, len(node.outputs)


def _hashable(value: object) -> Hashable:
    if isinstance(value, ir.TensorProtocol):
        return value.dtype, value.shape.numpy(), value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if isinstance(value, int | float | str | bytes) else id(value)


def bare_proto(node: ir.Node) -> onnx.NodeProto:
    """Serialize a node by itself, with inputs named i0, i1 and so on, and outputs o0, o1."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"i{index}" for index, value in enumerate(node.inputs))
    proto.output.extend(f"o{index}" for index in range(len(node.outputs)))
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return proto


def _indexed(node: ir.Node, inputs: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Run a gather or a scatter with numpy's indexing. Return None for any other node.

    onnx has these as Python loops over the elements, which take minutes on a long table.
    """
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
    """Runs single nodes, with one reference evaluator for all the nodes of the same form."""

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
                if form not in self._by_form:
                    self._by_form[form] = self._evaluator(node)
                self._by_node[node] = self._by_form[form]
            feeds = {f"i{index}": array for index, array in enumerate(inputs) if array is not None}
            with np.errstate(all="ignore"):
                return [np.asarray(output) for output in self._by_node[node].run(None, feeds)]
        except MemoryError:
            raise
        except Exception as error:  # Each operator raises whatever numpy does.
            raise RunError(
                f"{operator(node)} {node.name or ''}: {summary(error.__cause__ or error)}"
            ) from error

    def _evaluator(self, node: ir.Node) -> ReferenceEvaluator:
        proto = bare_proto(node)
        opsets = self._opsets
        if node.op_type in STANDARD_QUANTIZERS:
            proto.domain = ""
            opsets = {"": max(STANDARD_QUANTIZERS_OPSET, opsets[""])}
        # Given a lone node, onnx takes its newest opset, in which some attributes have become inputs.
        inputs = [onnx.ValueInfoProto(name=name) for name in proto.input if name]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
        return ReferenceEvaluator(onnx.helper.make_graph([proto], "node", inputs, outputs), opsets=opsets)


class StretchingOperators(Operators):
    """Lets Reshape and Expand take any multiple of the fixed number of tokens that their shapes count."""

    def __init__(self, opsets: Mapping[str, int], tokens: int) -> None:
        super().__init__(opsets)
        self._tokens = tokens

    def run(self, node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        if operator(node) in ("Reshape", "Expand") and inputs[0] is not None and inputs[1] is not None:
            stretch = self._expand_shape if operator(node) == "Expand" else self._reshape_shape
            inputs = [inputs[0], stretch(inputs[0], inputs[1])]
        return super().run(node, inputs)

    def _expand_shape(self, data: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return `shape` with 1 for each axis of tokens that `data` has already, which keeps its length."""
        shape = shape.copy()
        token_axes = np.flatnonzero(shape == self._tokens)
        # Broadcasting aligns the two shapes at their last axes.
        aligned = [1] * (len(shape) - data.ndim) + list(data.shape)
        data_lengths = np.array(aligned[len(aligned) - len(shape) :])
        shape[token_axes[data_lengths[token_axes] > 1]] = 1
        return shape

    def _reshape_shape(self, data: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return `shape` with -1 for its axis of tokens, if `data` does not fit it as it is."""
        shape = shape.copy()
        token_axes = np.flatnonzero(shape == self._tokens)
        if len(token_axes) and (shape > 0).all() and shape.prod() != data.size:
            # The last axis may be that of the columns, and as long by chance.
            last_is_columns = (
                len(token_axes) > 1 and token_axes[-1] == len(shape) - 1 and data.dtype.kind != "i"
            )
            token_axis = token_axes[-2] if last_is_columns else token_axes[-1]
            shape[token_axis] = -1
        return shape
