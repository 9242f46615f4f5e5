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
from rope_export.onnx_files.external_data import absence_of, is_absent
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.nodes import fed_inputs, operator, subgraphs
from rope_export.runtimes.weightless.operators import Operators, StretchingOperators
from rope_export.runtimes.weightless.shapes import ShapeInference, TensorType

# Larger values are kept only while they are among the latest few.
LARGE_ELEMENTS = 2**18
LARGE_KEPT = 3
# An input that decides a shape is a list of lengths or axes. Anything longer is data.
MAX_SIZING_ELEMENTS = 64
# A demand asks for a value's array, or for its TensorType.
Demand = tuple[Literal["value", "type"], ir.Value]
# Work meets one demand. It yields the demands that it needs met first, is sent each answer, and stores its
# own result in the Evaluation.
Work = Generator[Demand, Any, None]


class UnknownError(RunError):
    """A value or shape depends on content, on absent weights, or on an operator with unknown shapes."""


class PartialEvaluator:
    """Holds what the evaluations of one graph share, whatever their step."""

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
        """Start an evaluation at a step. `given` replaces inner values with arrays of the same shapes."""
        return Evaluation(self, step, given)

    def widened(self, feeder: Feeder, tokens: int) -> "PartialEvaluator":
        """Return an evaluator for more tokens than the file is fixed at.

        The caller must try whether that gives the same results.

        Args:
            feeder: Makes the longer inputs.
            tokens: The number of tokens that the file is fixed at.
        """
        other = copy.copy(self)
        other.feeder = feeder
        other.operators = StretchingOperators(self.model.opset_imports, tokens)
        return other


class Evaluation:
    """The values and shapes of a graph at one step, each worked out when it is first asked for.

    Its methods raise RunError: UnknownError, ShapeError, or a plain one where an operator fails.
    """

    def __init__(self, evaluator: PartialEvaluator, step: Step, given: Mapping[ir.Value, np.ndarray]) -> None:
        self.step = step
        self.flow = evaluator.flow
        # The elements of the largest array so far that the inputs decide.
        self.most_elements = 0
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
        """Run the node's operator on other inputs."""
        return self._shared.operators.run(node, inputs)

    def runs(self, node: ir.Node) -> bool:
        """Tell whether a node runs. It does not if an If around it takes the other branch."""
        owner = None if node.graph is None else self.flow.owners.get(node.graph)
        if owner is None:
            return True
        if operator(owner) != "If" or owner.inputs[0] is None:
            raise UnknownError(f"A {node.op_type} node is inside a {owner.op_type} node.")
        # The outer Ifs go first, since an inner condition may not exist on the other branch.
        return self.runs(owner) and _branch(owner, self.value(owner.inputs[0])) is node.graph

    def _resolve(self, demand: Demand) -> Any:
        """Meet a demand, and first all the demands that its work makes.

        The stack stands in for recursion, since a chain of thousands of nodes may lie behind a shape. As with
        calls, an UnknownError is passed to the work that made the demand, which may catch it.
        """
        stack: list[tuple[Demand, Work]] = []
        error: UnknownError | None = None
        while True:
            # Look the answer up, or start the work that gives it.
            answer = None if error else self._known(demand)
            if answer is None and error is None:
                kind, value = demand
                work = self._compute(value) if kind == "value" else self._infer(value)
                stack.append((demand, work))

            if not stack:
                if error:
                    raise error
                return answer

            # Resume the innermost work, until it makes another demand or ends.
            current_demand, work = stack[-1]
            try:
                demand = work.throw(error) if error else work.send(answer)
                error = None
            except StopIteration:
                # The work has stored its result, which the next round looks up.
                stack.pop()
                demand = current_demand
                error = None
            except UnknownError as raised:
                stack.pop()
                demand = current_demand
                error = raised

    def _known(self, demand: Demand) -> Any:
        """Return the stored answer to a demand, or None."""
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
            return
        self.most_elements = max(self.most_elements, array.size)
        if array.size > LARGE_ELEMENTS:
            self._large[value] = array
            self._latest.append(array)
        else:
            self._values[value] = array

    def _compute(self, value: ir.Value) -> Work:
        """Work out a value's array, and keep it."""
        node = value.producer()
        if value in self.flow.content:
            raise UnknownError(f"{value.name} depends on the tokens or pixels.")

        if node is None or operator(node) == "Constant":
            self._keep(value, self._input_or_constant(value))
        elif operator(node) in SHAPE_READERS and (source := node.inputs[0]):
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            source_type = yield "type", source
            lengths = np.array(_lengths(source_type, source, axes), np.int64)
            self._keep(value, lengths if operator(node) == "Shape" else np.array(lengths.prod()))
        elif operator(node) == "If" and node.inputs[0]:
            condition = yield "value", node.inputs[0]
            array = yield "value", _branch(node, condition).outputs[value.index() or 0]
            self._keep(value, array)
        elif subgraphs(node):
            raise UnknownError(f"{value.name} comes out of a {node.op_type} node.")
        elif operator(node) == "CastLike" and node.inputs[0] and node.inputs[1]:
            target_type = yield "type", node.inputs[1]
            dtype = ir.DataType(target_type.dtype)
            array = yield "value", node.inputs[0]
            self._keep(value, array.astype(dtype.numpy()))
        else:
            yield from self._run_operator(node, value)

    def _run_operator(self, node: ir.Node, wanted: ir.Value) -> Work:
        inputs: list[np.ndarray | None] = []
        for operand in node.inputs:
            if operand is None:
                inputs.append(None)
            else:
                array = yield "value", operand
                inputs.append(array)

        results = dict(zip(node.outputs, self.apply(node, inputs), strict=False))
        # The output that was asked for goes last, to be the last that is dropped.
        for output in sorted(results, key=lambda output: output is wanted):
            self._keep(output, results[output])

    def _input_or_constant(self, value: ir.Value) -> np.ndarray:
        tensor = self._shared.stored(value)
        if tensor is None:
            if value.graph is not self._shared.model.graph:
                raise UnknownError(f"{value.name} is carried by a loop, or is defined nowhere.")
            return self._shared.feeder.input(str(value.name), self.step)
        if isinstance(tensor, ir.ExternalTensor) and is_absent(tensor):
            raise UnknownError(f"{value.name} is stored in {tensor.location}, which is {absence_of(tensor)}.")
        return np.asarray(tensor.numpy())

    def _infer(self, value: ir.Value) -> Work:
        """Work out a value's type and shape, and keep them."""
        node = value.producer()
        tensor = self._shared.stored(value)
        if tensor is not None:
            self._types[value] = TensorType(tensor.dtype, tuple(tensor.shape.numpy()))
        elif node is None and value.graph is not self._shared.model.graph:
            self._types[value] = self._with_declared(value, TensorType())
        elif node is None:
            shape = self._shared.feeder.shape(str(value.name), self.step)
            self._types[value] = TensorType(value.dtype or 0, shape)
        elif operator(node) == "If" and node.inputs[0] and node.inputs[0] not in self.flow.content:
            condition = yield "value", node.inputs[0]
            self._types[value] = yield "type", _branch(node, condition).outputs[value.index() or 0]
        else:
            yield from self._infer_outputs(node)
            if not self._types[value].is_known and value not in self.flow.content and not subgraphs(node):
                # One such node is NonZero, with which some exporters repeat each column of a table.
                yield from self._type_by_running(value)
            if not self._types[value].is_known and (residual := self._residual(node)):
                self._types[value] = residual

    def _infer_outputs(self, node: ir.Node) -> Work:
        """Keep the types that shape inference gives a node's outputs."""
        types: list[TensorType | None] = []
        for operand in node.inputs:
            if operand is None:
                types.append(None)
            else:
                operand_type = yield "type", operand
                types.append(operand_type)

        sizing_arrays = {}
        sizing_inputs = SIZING_INPUTS.get(operator(node), slice(0))
        for index in range(len(types))[sizing_inputs]:
            operand = node.inputs[index]
            operand_type = types[index]
            if (
                operand
                and operand_type
                and operand_type.is_known
                and operand_type.size <= MAX_SIZING_ELEMENTS
            ):
                with suppress(UnknownError):  # The result's shape then stays unknown too.
                    sizing_arrays[index] = yield "value", operand

        if subgraphs(node):
            results = [TensorType()] * len(node.outputs)
        else:
            results = self._shared.inference.infer(node, types, sizing_arrays)
        for output, result in zip(node.outputs, results, strict=True):
            self._types[output] = result if result.is_known else self._with_declared(output, result)

    def _type_by_running(self, value: ir.Value) -> Work:
        # A weight is not unpacked only to learn its shape.
        if value in self.flow.dependent or operator(value.producer()) == "NonZero":
            with suppress(UnknownError):  # The shape then stays unknown.
                array = yield "value", value
                self._types[value] = TensorType(ir.DataType.from_numpy(array.dtype), array.shape)

    def _residual(self, node: ir.Node) -> TensorType | None:
        """Return the known type of an operand, if the node adds to the residual stream.

        That stream keeps its shape past a block whose own is not known, such as a mixture of experts.
        """
        if operator(node) != "Add" or not self.flow.content.issuperset(node.inputs):
            return None
        known = [self._types[value] for value in node.inputs if value and self._types[value].is_known]
        return known[0] if known else None

    def _with_declared(self, value: ir.Value, inferred: TensorType) -> TensorType:
        """Fill the gaps of an inferred type from what the file declares.

        The inferred type goes first, since a declaration goes stale when the file is edited.
        """
        dtype = inferred.dtype or value.dtype or 0
        if value.shape is None or (inferred.shape is not None and len(inferred.shape) != len(value.shape)):
            return TensorType(dtype, inferred.shape)

        shape = []
        inferred_shape = inferred.shape or [None] * len(value.shape)
        for length, dim in zip(inferred_shape, value.shape, strict=True):
            declared = dim if isinstance(dim, int) else self._symbols.get(str(dim))
            shape.append(declared if length is None else length)
        return TensorType(dtype, tuple(shape))

    @cached_property
    def _symbols(self) -> dict[str, int]:
        """Return the length that each named axis of the inputs has at this step."""
        lengths = {}
        for value in fed_inputs(self._shared.model):
            for dim, length in zip(value.shape or (), self.shape(value), strict=False):
                if isinstance(dim, ir.SymbolicDim) and dim.value:
                    lengths[str(dim)] = length
        return lengths


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor that the file stores for a value, if any. An input's default counts too."""
    if operator(value.producer()) == "Constant":
        return ir.convenience.get_const_tensor(value)
    return value.const_value if value.is_initializer() else None


def _lengths(tensor_type: TensorType, value: ir.Value, axes: slice) -> tuple[int, ...]:
    """Return the lengths of some axes of a value, or raise UnknownError."""
    lengths = None if tensor_type.shape is None else tensor_type.shape[axes]

    if lengths is None or None in lengths:
        raise UnknownError(f"The shape of {value.name} is not known without running the weights.")
    return tuple(length or 0 for length in lengths)


def _branch(node: ir.Node, condition: np.ndarray) -> ir.Graph:
    return node.attributes["then_branch" if condition.all() else "else_branch"].as_graph()
