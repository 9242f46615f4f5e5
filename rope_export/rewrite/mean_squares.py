"""Recognises the root of a norm that is spelt out: sqrt(mean(x^2) + epsilon), or its inverse."""

from dataclasses import dataclass

import onnx_ir as ir

from rope_export.onnx_files.nodes import input_at, operator, scalar_of


@dataclass(frozen=True)
class MeanSquare:
    """The parts of mean(x^2) + epsilon."""

    x: ir.Value
    mean: ir.Node
    epsilon: float


def exponent_of(node: ir.Node) -> float | None:
    """Return the constant power that a Sqrt or Pow raises its input to."""
    if operator(node) == "Sqrt":
        return 0.5
    if operator(node) == "Pow":
        return scalar_of(input_at(node, 1))
    return None


def mean_square_of(total: ir.Value | None) -> MeanSquare | None:
    """Return the value's parts, if it is mean(x^2) + epsilon."""
    add = total.producer() if total else None
    if add is None or operator(add) != "Add":
        return None
    for value, other in (add.inputs, add.inputs[::-1]):
        mean = value.producer() if value else None
        epsilon = scalar_of(other)
        if mean is None or operator(mean) != "ReduceMean" or not mean.attributes.get_int("keepdims", 1):
            continue
        if epsilon is not None and epsilon > 0:
            x = _squared_value(mean.inputs[0])
            if x is not None:
                return MeanSquare(x, mean, epsilon)
    return None


def _squared_value(square: ir.Value | None) -> ir.Value | None:
    """Return x, if the value is x * x or x^2."""
    node = square.producer() if square else None
    if node is None:
        return None
    x = input_at(node, 0)
    second = input_at(node, 1)
    if operator(node) == "Mul" and second is x:
        return x
    if operator(node) == "Pow" and scalar_of(second) == 2:
        return x
    return None
