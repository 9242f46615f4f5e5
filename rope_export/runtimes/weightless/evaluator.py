"""Evaluates a graph without its weights: shapes for all of it, and values for what no content decides.

Work is done on demand, so a table costs only the few nodes behind it, at any size and in the file's own
types.
"""

import copy
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Step
from rope_export.onnx_files.dataflow import SHAPE_READERS, SIZING_INPUTS, Flow
from rope_export.onnx_files.external_data import is_absent
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.nodes import fed_inputs, operator, subgraphs
from rope_export.runtimes.weightless.operators import Operators, StretchingOperators
from rope_export.runtimes.weightless.shapes import ShapeInference, TensorType

# Larger values are kept only while they are among the latest few.
LARGE_ELEMENTS = 2**18
LARGE_KEPT = 3
# An input that decides a shape is a list of lengths or axes. Anything longer is data.
MAX_SIZING_ELEMENTS = 64
Demand = tuple[Literal["value", "type"], ir.Value]
Work = Generator[Demand, Any, None]


class UnknownError(RunError):
    """It depends on content, on weights that are absent, or on an operator whose shapes are not known."""


class PartialEvaluator:
    def __init__(self, model: ir.Model, feeder: Feeder) -> None:
        self.model = model
        self.feeder = feeder
        self.flow = Flow(model, feeder.signature)
        self.operators = Operators(model.opset_imports)
        self.inference = ShapeInference(model.opset_imports)
        # What no input decides is computed once.
        self.constants: dict[ir.Value, np.ndarray] = {}
        self.stored = cache(_stored)

    def at(self, step: Step, given: Mapping[ir.Value, np.ndarray] = {}) -> "Evaluation":
        """`given` puts arrays in the place of inner values, in the same shapes."""
        return Evaluation(self, step, given)

    def widened(self, feeder: Feeder, tokens: int) -> "PartialEvaluator":
        """For more tokens than the file is fixed at. The caller must try whether that gives the same."""
        other = copy.copy(self)
        other.feeder = feeder
        other.operators = StretchingOperators(self.model.opset_imports, tokens)
        return other


class Evaluation:
    """Its methods raise RunError: UnknownError, ShapeError, or a plain one where an operator fails."""

    def __init__(self, evaluator: PartialEvaluator, step: Step, given: Mapping[ir.Value, np.ndarray]) -> None:
        self.step = step
        self.flow = evaluator.flow
        self._shared = evaluator
        self._constants = {} if given else evaluator.constants
        self._types: dict[ir.Value, TensorType] = {}
        self._values = dict(given)
        self._large: WeakValueDictionary[ir.Value, np.ndarray] = WeakValueDictionary()
        self._latest: deque[np.ndarray] = deque(maxlen=LARGE_KEPT)

    def value(self, value: ir.Value) -> np.ndarray:
        return self._resolve(("value", value))

    def type(self, value: ir.Value) -> TensorType:
        return self._resolve(("type", value))

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return _lengths(self.type(value), value, slice(None))

    def apply(self, node: ir.Node, inputs: list[np.ndarray | None]) -> list[np.ndarray]:
        """The node's operator on other inputs."""
        return self._shared.operators.run(node, inputs)

    def runs(self, node: ir.Node) -> bool:
        """False if an If around the node takes its other branch."""
        if node.graph is not None and (owner := self.flow.owners.get(node.graph)) is not None:
            if operator(owner) != "If" or owner.inputs[0] is None:
                raise UnknownError(f"It stands inside a {owner.op_type} node.")
            # The outer ones first, since an inner condition may not exist on the other branch.
            return self.runs(owner) and _branch(owner, self.value(owner.inputs[0])) is node.graph
        return True

    def _resolve(self, demand: Demand) -> Any:
        """Without recursion, since a chain of thousands of nodes may lie behind a shape."""
        stack: list[tuple[Demand, Work]] = []
        error: UnknownError | None = None
        while True:
            answer = None if error else self._known(demand)
            if answer is None and error is None:
                stack.append((demand, (self._compute if demand[0] == "value" else self._infer)(demand[1])))
            if not stack:
                if error:
                    raise error
                return answer
            try:
                demand = stack[-1][1].throw(error) if error else stack[-1][1].send(answer)
                error = None
            except StopIteration:
                demand = stack.pop()[0]
                error = None
            except UnknownError as raised:
                demand = stack.pop()[0]
                error = raised

    def _known(self, demand: Demand) -> Any:
        kind, value = demand
        if kind == "type":
            return self._types.get(value)
        for store in (self._values, self._constants, self._large):
            if (array := store.get(value)) is not None:
                return array
        return None

    def _keep(self, value: ir.Value, array: np.ndarray) -> None:
        if value not in self.flow.dependent:
            self._constants[value] = array
        elif array.size > LARGE_ELEMENTS:
            self._large[value] = array
            self._latest.append(array)
        else:
            self._values[value] = array

    def _compute(self, value: ir.Value) -> Work:
        node = value.producer()
        if value in self.flow.content:
            raise UnknownError(f"{value.name} depends on the tokens or pixels.")
        if node is None or operator(node) == "Constant":
            self._keep(value, self._given(value))
        elif operator(node) in SHAPE_READERS and (source := node.inputs[0]):
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            lengths = np.array(_lengths((yield "type", source), source, axes), np.int64)
            self._keep(value, lengths if operator(node) == "Shape" else np.array(lengths.prod()))
        elif operator(node) == "If" and node.inputs[0]:
            branch = _branch(node, (yield "value", node.inputs[0]))
            self._keep(value, (yield "value", branch.outputs[value.index() or 0]))
        elif subgraphs(node):
            raise UnknownError(f"{value.name} comes out of a {node.op_type} node.")
        elif operator(node) == "CastLike" and node.inputs[0] and node.inputs[1]:
            dtype = ir.DataType((yield "type", node.inputs[1]).dtype)
            self._keep(value, (yield "value", node.inputs[0]).astype(dtype.numpy()))
        else:
            inputs = []
            for each in node.inputs:
                inputs.append(None if each is None else (yield "value", each))
            results = dict(zip(node.outputs, self.apply(node, inputs), strict=False))
            # The one that was asked for goes last, to be the last that is dropped.
            for output in sorted(results, key=lambda output: output is value):
                self._keep(output, results[output])

    def _given(self, value: ir.Value) -> np.ndarray:
        if (tensor := self._shared.stored(value)) is None:
            if value.graph is not self._shared.model.graph:
                raise UnknownError(f"{value.name} is carried by a loop, or is defined nowhere.")
            return self._shared.feeder.input(str(value.name), self.step)
        if isinstance(tensor, ir.ExternalTensor) and is_absent(tensor):
            raise UnknownError(f"{value.name} is stored in {tensor.location}, which is absent.")
        return np.asarray(tensor.numpy())

    def _infer(self, value: ir.Value) -> Work:
        node = value.producer()
        if (tensor := self._shared.stored(value)) is not None:
            self._types[value] = TensorType(tensor.dtype, tuple(tensor.shape.numpy()))
        elif node is None and value.graph is not self._shared.model.graph:
            self._types[value] = self._with_declared(value, TensorType())
        elif node is None:
            self._types[value] = TensorType(
                value.dtype or 0, self._shared.feeder.shape(str(value.name), self.step)
            )
        elif operator(node) == "If" and node.inputs[0] and node.inputs[0] not in self.flow.content:
            branch = _branch(node, (yield "value", node.inputs[0]))
            self._types[value] = yield "type", branch.outputs[value.index() or 0]
        else:
            types = []
            data = {}
            for each in node.inputs:
                types.append(None if each is None else (yield "type", each))
            for index in range(len(types))[SIZING_INPUTS.get(operator(node), slice(0))]:
                each = node.inputs[index]
                kind = types[index]
                if each and kind and kind.is_known and kind.size <= MAX_SIZING_ELEMENTS:
                    with suppress(UnknownError):  # The result's shape then stays unknown too.
                        data[index] = yield "value", each
            results = (
                [TensorType()] * len(node.outputs)
                if subgraphs(node)
                else self._shared.inference.infer(node, types, data)
            )
            for output, result in zip(node.outputs, results, strict=True):
                self._types[output] = result if result.is_known else self._with_declared(output, result)
            if not self._types[value].is_known and value not in self.flow.content and not subgraphs(node):
                # Such as NonZero, with which some exporters repeat each column of a table.
                yield from self._type_by_running(value)
            if not self._types[value].is_known and (residual := self._residual(node)):
                self._types[value] = residual

    def _type_by_running(self, value: ir.Value) -> Work:
        # A weight is not unpacked only to learn its shape.
        if value in self.flow.dependent or operator(value.producer()) == "NonZero":
            with suppress(UnknownError):  # The shape then stays unknown.
                array = yield "value", value
                self._types[value] = TensorType(ir.DataType.from_numpy(array.dtype), array.shape)

    def _residual(self, node: ir.Node) -> TensorType | None:
        """The residual stream keeps its shape past a block whose own is not known, such as experts."""
        if operator(node) != "Add" or not self.flow.content.issuperset(node.inputs):
            return None
        known = [self._types[value] for value in node.inputs if value and self._types[value].is_known]
        return known[0] if known else None

    def _with_declared(self, value: ir.Value, inferred: TensorType) -> TensorType:
        """Only where nothing else says: what a file declares goes stale when it is edited."""
        if value.shape is None or (inferred.shape is not None and len(inferred.shape) != len(value.shape)):
            return TensorType(inferred.dtype or value.dtype or 0, inferred.shape)
        declared = (dim if isinstance(dim, int) else self._symbols.get(str(dim)) for dim in value.shape)
        pairs = zip(inferred.shape or [None] * len(value.shape), declared, strict=True)
        return TensorType(inferred.dtype or value.dtype or 0, tuple(b if a is None else a for a, b in pairs))

    @cached_property
    def _symbols(self) -> dict[str, int]:
        return {
            str(dim): length
            for value in fed_inputs(self._shared.model)
            for dim, length in zip(value.shape or (), self.shape(value), strict=False)
            if isinstance(dim, ir.SymbolicDim) and dim.value
        }


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    """An input's default counts too."""
    if operator(value.producer()) == "Constant":
        return ir.convenience.get_const_tensor(value)
    return value.const_value if value.is_initializer() else None


def _lengths(kind: TensorType, value: ir.Value, axes: slice) -> tuple[int, ...]:
    lengths = None if kind.shape is None else kind.shape[axes]
    if lengths is None or None in lengths:
        raise UnknownError(f"The shape of {value.name} is not known without running the weights.")
    return tuple(length or 0 for length in lengths)


def _branch(node: ir.Node, condition: np.ndarray) -> ir.Graph:
    return node.attributes["then_branch" if condition.all() else "else_branch"].as_graph()
