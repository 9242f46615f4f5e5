"""Makes each norm that is spelt out one node, and joins an RMS norm with the residual sum before it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.sizes import counted
from rope_export.onnx_files.editing import Editor, runtime_node, substitute
from rope_export.onnx_files.nodes import input_at, operator, scalar_of
from rope_export.rewrite.base import Rewrite
from rope_export.rewrite.fusion.base import (
    KERNEL_TYPES,
    CannotFuseError,
    OpsetRewrite,
    axis_lengths,
    fixed_length,
    only_reader,
    other_input,
    type_of,
    varied_probes,
)
from rope_export.rewrite.mean_squares import exponent_of, mean_square_of
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError

RMS_NORM = "RMSNormalization"
# The skip norm gives its sum at this output. Those between hold statistics, for training.
SUM_OUTPUT = 3


@dataclass(frozen=True)
class _Norm:
    operator: str
    x: ir.Value
    result: ir.Value
    epsilon: float
    # The weight, and for a layer norm perhaps the bias. A norm with no weight gets an array of ones.
    parameters: tuple[ir.Value | np.ndarray, ...]
    # A Transpose just ahead of it that leaves the channels last, and may as well follow it.
    permutation: Sequence[int] | None = None
    # The type that x is cast to between that Transpose and the norm.
    cast_to: int | None = None


class FuseNorms(OpsetRewrite[list[_Norm]]):
    work = "Fusing norms"

    def plan(self) -> list[_Norm]:
        roots = [node for node in self.file.model.graph if exponent_of(node) in (0.5, -0.5)]
        if not roots:
            return []
        reader = _NormReader(varied_probes(self.file))
        norms = []
        for root in roots:
            with suppress(CannotFuseError, UnknownError):  # It is no norm, or is as right where it stands.
                norms.append(reader.read(root))
        return norms

    def apply(self, plan: list[_Norm]) -> None:
        # The last goes first, so that a norm of a norm still reads a value that is then replaced.
        for norm in reversed(plan):
            producer = norm.result.producer()
            assert producer is not None
            editor = Editor(producer)
            x = norm.x if norm.cast_to is None else editor.op("Cast", norm.x, to=norm.cast_to)
            result = editor.op(norm.operator, x, *norm.parameters, epsilon=norm.epsilon)
            if norm.permutation:
                result = editor.op("Transpose", result, perm=norm.permutation)
            substitute(norm.result, result)
        self.observed.changed.append(f"{counted(len(plan), 'norm')} became one node each")


class _NormReader:
    def __init__(self, probes: Sequence[Evaluation]) -> None:
        self._probes = probes

    def read(self, root: ir.Node) -> _Norm:
        """Return the norm that takes this root. Raises CannotFuseError if there is none."""
        square = mean_square_of(root.inputs[0])
        if (
            square is None
            or square.x not in self._probes[0].flow.content
            or not self._is_on_channels(square.mean)
        ):
            raise CannotFuseError("it is no root of a mean square over the channels")
        result = _divided(square.x, root)
        uncentred = self._before_centring(square.x)
        x = uncentred or square.x
        channels = fixed_length(axis_lengths(x, self._probes)[-1])
        if channels is None or type_of(x, self._probes) not in KERNEL_TYPES:
            raise CannotFuseError("no kernel takes it")

        x, result = self._outside_casts(x, result)
        parameters: list[ir.Value | np.ndarray] = []
        for name in ("Mul", "Add") if uncentred else ("Mul",):
            node = only_reader(result)
            if (
                node is None
                or operator(node) != name
                or not self._is_vector(other_input(node, result), channels)
            ):
                break
            parameters.append(other_input(node, result))
            result = node.outputs[0]
        ones = np.ones(channels, type_of(x, self._probes).numpy())

        name = "LayerNormalization" if uncentred else RMS_NORM
        return _ahead_of_transpose(_Norm(name, x, result, square.epsilon, tuple(parameters or [ones])))

    def _is_on_channels(self, mean: ir.Node) -> bool:
        x = mean.inputs[0]
        given = input_at(mean, 1)
        axes = self._probes[0].value(given).tolist() if given else list(mean.attributes.get_ints("axes", ()))
        return x is not None and axes in ([-1], [len(self._probes[0].shape(x)) - 1])

    def _before_centring(self, value: ir.Value) -> ir.Value | None:
        """Return x, if the value is x - mean(x)."""
        node = value.producer()
        if node is None or operator(node) != "Sub":
            return None
        x, subtracted = filter(None, node.inputs)
        mean = subtracted.producer()
        if mean is None or operator(mean) != "ReduceMean" or mean.inputs[0] is not x:
            return None
        keeps_axis = mean.attributes.get_int("keepdims", 1) == 1
        return x if keeps_axis and self._is_on_channels(mean) else None

    def _outside_casts(self, x: ir.Value, result: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Step over the casts from fp16 and back, since the operators compute in fp32 themselves."""
        widening = x.producer()
        narrowing = only_reader(result)
        if widening is None or narrowing is None or {operator(widening), operator(narrowing)} != {"Cast"}:
            return x, result
        [narrow_x] = filter(None, widening.inputs)
        types = {type_of(value, self._probes) for value in (narrow_x, narrowing.outputs[0])}
        return (narrow_x, narrowing.outputs[0]) if types == {ir.DataType.FLOAT16} else (x, result)

    def _is_vector(self, value: ir.Value, channels: int) -> bool:
        probe = self._probes[0]
        return value not in probe.flow.dependent and probe.shape(value) == (channels,)


def _divided(x: ir.Value, root: ir.Node) -> ir.Value:
    """Return x over its root mean square, given the node that takes that root or its inverse."""
    value = root.outputs[0]
    is_inverse = exponent_of(root) == -0.5
    node = only_reader(value)
    is_one_over = node is not None and operator(node) == "Div" and scalar_of(node.inputs[0]) == 1
    if node is not None and not is_inverse and (is_one_over or operator(node) == "Reciprocal"):
        value = node.outputs[0]
        is_inverse = True
        node = only_reader(value)

    if node is not None and is_inverse and operator(node) == "Mul" and other_input(node, value) is x:
        return node.outputs[0]
    if node is not None and not is_inverse and operator(node) == "Div" and node.inputs[0] is x:
        return node.outputs[0]
    raise CannotFuseError("it does not divide x")


def _ahead_of_transpose(norm: _Norm) -> _Norm:
    """Move the norm ahead of a Transpose that leaves the channels last, so that q and k can stay packed."""
    node = norm.x.producer()
    cast_to = None
    if node and operator(node) == "Cast" and node.inputs[0]:
        cast_to = node.attributes.get_int("to")
        node = node.inputs[0].producer()
    if node is None or operator(node) != "Transpose" or node.inputs[0] is None:
        return norm
    permutation = list(node.attributes.get_ints("perm", ()))
    if permutation[-1:] != [len(permutation) - 1]:
        return norm
    return replace(norm, x=node.inputs[0], permutation=permutation, cast_to=cast_to)


class FuseSkipNorms(Rewrite):
    """Joins RMS norms in fp32 only.

    In fp16, older CUDA kernels sum the squares in fp16 and silently give zeros for large activations
    (onnxruntime issue 29034). SkipLayerNormalization takes five times as long as its two nodes on a CPU.
    """

    work = "Joining norms with their sums"

    def rewrite(self, model: ir.Model) -> None:
        norms = [node for node in model.graph if operator(node) == RMS_NORM]
        if not norms:
            return
        probes = varied_probes(self.file)
        by_sum: dict[ir.Node, ir.Node] = {}
        for norm in norms:
            with suppress(UnknownError):  # The two nodes are as right apart.
                if addition := _residual_sum(norm, probes):
                    by_sum.setdefault(addition, norm)

        for addition, norm in by_sum.items():
            _join(addition, norm)
        if by_sum:
            model.graph.sort()
            self.observed.changed.append(f"{counted(len(by_sum), 'norm')} took in the residual sum")


def _residual_sum(norm: ir.Node, probes: Sequence[Evaluation]) -> ir.Node | None:
    """Return the Add ahead of a norm, if the skip norm's kernels take both."""
    x, weight = filter(None, norm.inputs)
    addition = x.producer()
    if addition is None or operator(addition) != "Add" or norm.attributes.get_int("axis", -1) not in (-1, 2):
        return None
    axes = axis_lengths(x, probes)
    if len(axes) != 3 or axis_lengths(weight, probes) != axes[-1:] or weight in probes[0].flow.dependent:
        return None
    is_unbroadcast = all(axis_lengths(value, probes) == axes for value in addition.inputs if value)
    is_fp32 = type_of(x, probes) == type_of(weight, probes) == ir.DataType.FLOAT
    return addition if is_unbroadcast and is_fp32 else None


def _join(addition: ir.Node, norm: ir.Node) -> None:
    total = addition.outputs[0]
    needs_sum = total.is_graph_output() or any(node is not norm for node in total.consumers())
    results = runtime_node(
        Editor(addition),
        "SkipSimplifiedLayerNormalization",
        [*addition.inputs, norm.inputs[1]],
        {"epsilon": norm.attributes.get_float("epsilon", 1e-5)},
        outputs=SUM_OUTPUT + 1 if needs_sum else 1,
    )
    substitute(norm.outputs[0], results[0])
    for unused in results[1:SUM_OUTPUT]:
        unused.name = ""
    if needs_sum:
        substitute(total, results[SUM_OUTPUT])
