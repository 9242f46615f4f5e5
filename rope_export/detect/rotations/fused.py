"""Reads the fused operators, which hold a whole rotation in one node.

This says which channels they pair, and which rows of their cos and sin tables they read.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.layouts import Bands, Layout, mrope_axes
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.runtimes.weightless.evaluator import Evaluation

ONNX_ROTARY = "RotaryEmbedding"
RUNTIME_ROTARY = "com.microsoft:RotaryEmbedding"
MULTIMODAL_ROTARY = "com.microsoft:MRotaryEmbedding"
ROTARY_OPERATORS = (ONNX_ROTARY, RUNTIME_ROTARY, MULTIMODAL_ROTARY)
# GroupQueryAttention takes the index of each row's last token, and the total length, at these inputs.
LAST_INDEX = 5
TOTAL_LENGTH = 6


@dataclass(frozen=True)
class Slots:
    """Where an operator takes each input, and its name for adjacent pairs."""

    cos: int
    sin: int
    positions: int
    interleaved: str = "interleaved"


SLOTS = {
    ONNX_ROTARY: Slots(1, 2, 3),
    RUNTIME_ROTARY: Slots(2, 3, 1),
    MULTIMODAL_ROTARY: Slots(2, 3, 1),
    GROUP_QUERY_ATTENTION: Slots(7, 8, 9, "rotary_interleaved"),
}


def rotates_inside(node: ir.Node) -> bool:
    """Tell whether an attention operator rotates q and k itself."""
    return bool(node.attributes.get_int("do_rotary"))


def caches(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """Return the operator's cos and sin tables. Raise RunError if it has none."""
    slots = SLOTS[operator(node)]
    cos = input_at(node, slots.cos)
    sin = input_at(node, slots.sin)
    if cos is None or sin is None:
        raise RunError(f"{operator(node)} has no tables.")
    return cos, sin


def position_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that decide the positions. There are none if the tables have a row for each token."""
    indices = [SLOTS[operator(node)].positions]
    if operator(node) == GROUP_QUERY_ATTENTION:
        indices += [LAST_INDEX, TOTAL_LENGTH]
    inputs = [input_at(node, index) for index in indices]
    return [value for value in inputs if value is not None]


def layout_of(node: ir.Node, evaluation: Evaluation) -> Layout:
    """Return the channels that the operator pairs. Raise RunError if its tables do not fit its heads."""
    shape = _input_shape(node, evaluation)
    cos, _ = caches(node)
    columns = evaluation.shape(cos)[-1]
    width = 2 * columns
    heads = node.attributes.get_int("num_heads")
    declared_width = node.attributes.get_int("rotary_embedding_dim")
    if operator(node) == GROUP_QUERY_ATTENTION:
        declared_width = width
        heads = heads or 1
        if input_at(node, 1) is None:
            # With no separate k and v, the first input holds all three.
            heads += 2 * node.attributes.get_int("kv_num_heads", 0)

    if len(shape) == 4:
        head_dim = shape[-1]
    elif heads:
        head_dim = shape[-1] // heads
    else:
        head_dim = width

    is_adjacent = node.attributes.get_int(SLOTS[operator(node)].interleaved)
    tables_fit = (declared_width or head_dim) == width and 0 < width <= head_dim
    if not tables_fit or shape[-1] % head_dim != 0:
        raise RunError(f"{operator(node)} has tables of {columns} columns for heads of {head_dim} channels.")
    return Layout(head_dim, columns, "adjacent" if is_adjacent else "half")


def batch_and_tokens(node: ir.Node, evaluation: Evaluation) -> tuple[int, int]:
    shape = _input_shape(node, evaluation)
    return shape[0], shape[-2]


def _input_shape(node: ir.Node, evaluation: Evaluation) -> tuple[int, ...]:
    assert node.inputs[0] is not None
    shape = evaluation.shape(node.inputs[0])
    if len(shape) not in (3, 4) or node.attributes.get_int("is_packed_batching"):
        raise RunError(f"{operator(node)} must take three or four axes, without packed batching.")
    return shape


def positions(node: ir.Node, evaluation: Evaluation) -> np.ndarray:
    """Return `[batch or 1, tokens]` or `[3, batch, tokens]` positions, as onnxruntime counts them."""
    given = input_at(node, SLOTS[operator(node)].positions)
    ids = None if given is None else evaluation.value(given).astype(np.int64)
    if operator(node) == GROUP_QUERY_ATTENTION:
        return _group_query_positions(node, ids, evaluation)

    assert ids is not None
    if operator(node) == RUNTIME_ROTARY and ids.size == 1:
        # A lone number is the position of the first token.
        return ids.reshape(1, 1) + np.arange(_tokens(node, evaluation))
    return np.atleast_2d(ids)


def _group_query_positions(node: ir.Node, ids: np.ndarray | None, evaluation: Evaluation) -> np.ndarray:
    last_index, total = (evaluation.value(value).astype(np.int64) for value in position_inputs(node)[-2:])
    tokens = _tokens(node, evaluation)
    is_prompt = total.max() == tokens
    if is_prompt:
        first = 0 if ids is None else ids.flat[0]
        return np.arange(tokens)[None] + first
    if ids is None:
        return last_index.reshape(-1, 1) + 1 - tokens + np.arange(tokens)
    return np.atleast_2d(ids)


def _tokens(node: ir.Node, evaluation: Evaluation) -> int:
    size = evaluation.step.size
    if not size.grid:
        # A step in a sequence knows its own tokens, which saves inferring the shapes of every earlier layer.
        return size.tokens
    _, tokens = batch_and_tokens(node, evaluation)
    return tokens


def rows(node: ir.Node, cache: np.ndarray, evaluation: Evaluation) -> np.ndarray:
    """Return the rows of a table that the operator reads, as `[batch or 1, tokens, pairs]`.

    Raises:
        RunError: A position lies outside the table, or the sections of a multimodal operator do not fit.
    """
    ids = positions(node, evaluation)
    if ids.min() < 0 or ids.max() >= len(cache):
        asked = ids.min() if ids.min() < 0 else ids.max()
        raise RunError(f"{operator(node)} asks for row {asked:,} of a table of {len(cache):,}.")
    if operator(node) != MULTIMODAL_ROTARY:
        return cache[ids]

    sections = node.attributes.get_ints("mrope_section") or ()
    pairs = np.arange(cache.shape[-1])
    if ids.ndim != 3 or len(ids) != 3 or len(sections) != 3 or sum(sections) != len(pairs):
        raise RunError(f"{operator(node)} needs three axes of positions, and sections that cover its pairs.")
    bands: Bands = "interleaved" if node.attributes.get_int("mrope_layout") else "contiguous"
    axis_of_pair = mrope_axes(bands, list(sections), len(pairs))
    position_of_pair = np.moveaxis(ids, 0, -1)[..., axis_of_pair]
    return cache[position_of_pair, pairs]
