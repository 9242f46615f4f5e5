"""Reads what a layer's nodes do to its attention scores and weights, to name causes and guide repairs."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from rope_export.detect.attention.cuts import Cut
from rope_export.detect.attention.search import PRODUCTS, Attention
from rope_export.detect.tables.quantizers import Quantization
from rope_export.onnx_files.dataflow import value_inputs
from rope_export.onnx_files.nodes import operator, readers
from rope_export.runtimes.weightless.evaluator import Evaluation

# A score that is off by 1 changes a weight by a factor of e, and few weights are above an eighth.
COARSEST_SCORE_STEP = 2.0
COARSEST_WEIGHT_STEP = 0.125


@dataclass(frozen=True)
class Setting:
    """A number in which a layer differs from the model's. None stands for no cap, or no window."""

    name: Literal["scale", "softcap", "window"]
    # The file's number, and the model's.
    own: float | None
    wanted: float | None


def score_nodes(cut: Cut, attention: Attention) -> list[ir.Node]:
    """Return the nodes between the products of q and k and the softmax, in order."""
    products = [product.outputs[0] for product in attention.products]
    if not products:
        return []
    nodes = cut.behind(filter(None, attention.node.inputs), stop=products)
    return [node for node in nodes if node.outputs[0] in cut.flow.content]


def soft_cap(cut: Cut, probe: Evaluation) -> float | None:
    """Return the cap in `cap * tanh(scores / cap)`, or None if the layer does not cap its scores."""
    attention = cut.attentions[0]
    if not attention.products:
        return attention.node.attributes.get_float("softcap") or None
    tanh_nodes = [node for node in score_nodes(cut, attention) if operator(node) == "Tanh"]
    if not tanh_nodes:
        return None

    for node, index in readers(tanh_nodes[0].outputs[0], ("Cast", "Identity")):
        if operator(node) not in ("Mul", "Div"):
            continue
        factor = node.inputs[1 - index]
        if factor is not None and factor not in cut.flow.dependent:
            number = float(probe.value(factor).flat[0])
            return number if operator(node) == "Mul" or not number else 1 / number
    return 1.0


def weight_nodes(cut: Cut, attention: Attention) -> list[ir.Node]:
    """Return the nodes between the softmax and the product with v, in order."""
    if not attention.products:
        return []
    reached = set(attention.node.outputs)
    nodes = []
    for node in cut.nodes:
        if not reached.isdisjoint(value_inputs(node)) and not PRODUCTS.search(node.op_type):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def erasing_quantizer(cut: Cut, scale: float) -> tuple[ir.Node, float] | None:
    """Return a quantizer that leaves nothing of the scores or the weights, with its step.

    `scale` is the factor by which the layer multiplies its scores.
    """
    for attention in cut.attentions:
        for node, limit in _coarsest_steps(cut, attention, scale).items():
            quantization = Quantization.of(node) if node.op_type == "QuantizeLinear" else None
            if quantization and quantization.scale > limit:
                return node, float(quantization.scale)
    return None


def _coarsest_steps(cut: Cut, attention: Attention, scale: float) -> dict[ir.Node, float]:
    """Return the coarsest quantization step that is bearable at each node on the scores and the weights."""
    nodes = score_nodes(cut, attention)
    scalings = [index for index, node in enumerate(nodes) if operator(node) in ("Mul", "Div")]
    last_scaling = max(scalings, default=-1)

    limits = {}
    for index, node in enumerate(nodes):
        # An error before the last scaling shrinks with the scores.
        shrinkage = 1 if index > last_scaling else min(scale, 1)
        limits[node] = COARSEST_SCORE_STEP / shrinkage
    return limits | dict.fromkeys(weight_nodes(cut, attention), COARSEST_WEIGHT_STEP)
