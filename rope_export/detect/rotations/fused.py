"""The operators that hold a whole rotation: which channels they pair, and which rows of their tables they
read.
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
    return bool(node.attributes.get_int("do_rotary"))


def caches(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    slots = SLOTS[operator(node)]
    cos = input_at(node, slots.cos)
    sin = input_at(node, slots.sin)
    if cos is None or sin is None:
        raise RunError(f"{operator(node)} has no tables.")
    return cos, sin


def position_inputs(node: ir.Node) -> list[ir.Value]:
    """Empty if the tables have a row for each token already."""
    counts = (LAST_INDEX, TOTAL_LENGTH) if operator(node) == GROUP_QUERY_ATTENTION else ()
    return list(filter(None, (input_at(node, at) for at in (SLOTS[operator(node)].positions, *counts))))


def layout_of(node: ir.Node, evaluation: Evaluation) -> Layout:
    shape = _input_shape(node, evaluation)
    columns = evaluation.shape(caches(node)[0])[-1]
    heads = node.attributes.get_int("num_heads")
    width = node.attributes.get_int("rotary_embedding_dim")
    if operator(node) == GROUP_QUERY_ATTENTION:
        # With no separate k and v, the first input holds all three.
        heads = (heads or 1) + (0 if input_at(node, 1) else 2 * node.attributes.get_int("kv_num_heads", 0))
        width = 2 * columns
    head_dim = shape[-1] if len(shape) == 4 else shape[-1] // heads if heads else 2 * columns
    is_adjacent = node.attributes.get_int(SLOTS[operator(node)].interleaved)
    if (width or head_dim) != 2 * columns or not 0 < 2 * columns <= head_dim or shape[-1] % head_dim:
        raise RunError(f"{operator(node)} has tables of {columns} columns for heads of {head_dim} channels.")
    return Layout(head_dim, columns, "adjacent" if is_adjacent else "half")


def batch_and_tokens(node: ir.Node, evaluation: Evaluation) -> tuple[int, int]:
    shape = _input_shape(node, evaluation)
    return shape[0], shape[-2]


def _input_shape(node: ir.Node, evaluation: Evaluation) -> tuple[int, ...]:
    assert node.inputs[0] is not None
    shape = evaluation.shape(node.inputs[0])
    if len(shape) not in (3, 4) or node.attributes.get_int("is_packed_batching"):
        raise RunError(f"{operator(node)} takes its tokens in a form that is not known here.")
    return shape


def positions(node: ir.Node, evaluation: Evaluation) -> np.ndarray:
    """`[batch or 1, tokens]`, or `[3, batch, tokens]`, as onnxruntime's kernels count them."""
    given = input_at(node, SLOTS[operator(node)].positions)
    ids = None if given is None else evaluation.value(given).astype(np.int64)
    if operator(node) != GROUP_QUERY_ATTENTION:
        assert ids is not None
        if operator(node) == RUNTIME_ROTARY and ids.size == 1:
            # A lone number is the position of the first token.
            return ids.reshape(1, 1) + np.arange(_tokens(node, evaluation))
        return np.atleast_2d(ids)
    last, total = (evaluation.value(value).astype(np.int64) for value in position_inputs(node)[-2:])
    tokens = _tokens(node, evaluation)
    if total.max() == tokens:
        return np.arange(tokens)[None] + (0 if ids is None else ids.flat[0])
    return last.reshape(-1, 1) + 1 - tokens + np.arange(tokens) if ids is None else np.atleast_2d(ids)


def _tokens(node: ir.Node, evaluation: Evaluation) -> int:
    """A step in a sequence says so itself, which saves inferring the shapes of every earlier layer."""
    size = evaluation.step.size
    return batch_and_tokens(node, evaluation)[1] if size.grid else size.tokens


def rows(node: ir.Node, cache: np.ndarray, evaluation: Evaluation) -> np.ndarray:
    """`[batch or 1, tokens, pairs]`. Raises RunError for a position outside the table."""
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
    return cache[np.moveaxis(ids, 0, -1)[..., mrope_axes(bands, list(sections), len(pairs))], pairs]
