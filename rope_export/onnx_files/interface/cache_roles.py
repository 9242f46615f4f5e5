"""Which inputs and outputs are a decoder's cache, how they pair up, and how they are laid out."""

import re
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from rope_export.onnx_files.dataflow import downstream
from rope_export.onnx_files.interface.signature import CacheEntry, Role, TensorInfo
from rope_export.onnx_files.nodes import input_at, operator, readers, scalar_of
from rope_export.onnx_files.operator_groups import CACHE_WRITERS, GROUP_QUERY_ATTENTION, SPARSE_ATTENTION

CACHE_NAME = re.compile(r"past|present|cache|key_values|(^|_)kv(_|$)")
RECURRENT = re.compile(r"conv|ssm|recurrent|state|length|window")
# Words that only say whether a tensor goes in or comes out.
FILLERS = {"past", "present", "cache", "input", "output", "in", "out", "new", "updated", "layer", "layers"}
SPELLINGS = {"k": "key", "keys": "key", "v": "value", "values": "value"}
# For each attention operator, the input that takes the past keys. The values come next.
ATTENTION_PAST = {
    GROUP_QUERY_ATTENTION: 3,
    SPARSE_ATTENTION: 3,
    "Attention": 4,
    "com.microsoft:MultiHeadAttention": 6,
}
UNCHANGED = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear")
PROJECTIONS = ("MatMul", "MatMulInteger")


def is_cache_name(name: object) -> bool:
    return bool(CACHE_NAME.search(str(name).lower()))


def is_past(value: ir.Value) -> bool:
    """A counter or a flag is one only if the file also returns it."""
    if _extended_by_graph(value) is not None:
        return True
    outputs = value.graph.outputs if value.graph else ()
    is_returned = any(is_cache_name(output.name) and _words(output) == _words(value) for output in outputs)
    return is_cache_name(value.name) and (is_returned or len(value.shape or ()) > 2)


def is_written_in_place(past: ir.Value) -> bool:
    uses = readers(past, (*UNCHANGED, "Transpose", "Reshape"))
    return any(operator(node) in CACHE_WRITERS and not index for node, index in uses)


def past_info(value: ir.Value, info: TensorInfo) -> TensorInfo:
    """With its axes, and with a head size that the file leaves symbolic taken from the graph."""
    rank = len(info.shape)
    shape = list(info.shape)
    axes = [""] * rank
    tokens = _token_axis(value, info)
    if tokens is not None:
        axes[tokens] = "past"
    if window := _own_window(value):
        shape[2] = shape[2] or window
    if (batch := next((a for a in range(rank - 1) if shape[a] is None and a != tokens), None)) is not None:
        axes[batch] = "batch"
    if rank and shape[-1] is None and not axes[-1]:
        shape[-1] = _head_size(value, info)
    return replace(info, axes=tuple(axes), shape=tuple(shape))


def with_shared_head_sizes(infos: Mapping[ir.Value, TensorInfo]) -> dict[ir.Value, TensorInfo]:
    """A head size that was found for one past holds for all whose last axis has the same name."""
    pasts = {value: info for value, info in infos.items() if info.role == Role.PAST and value.shape}
    names = {value: str(value.shape[-1]) for value in pasts if value.shape}
    known = {
        names[value]: info.shape[-1]
        for value, info in pasts.items()
        if info.shape[-1] and names[value] != "None"
    }
    return {
        value: replace(info, shape=(*info.shape[:-1], known[names[value]]))
        if value in pasts and info.shape[-1] is None and names[value] in known
        else info
        for value, info in infos.items()
    }


def cache_entries(model: ir.Model, pasts: Mapping[ir.Value, TensorInfo]) -> tuple[CacheEntry, ...]:
    """Names go before the graph, since callers wire a present to its past by name."""
    outputs = list(model.graph.outputs)
    by_name = {_words(value): value for value in outputs if is_cache_name(value.name)}
    entries = []
    taken = set()
    for order, (past, info) in enumerate(pasts.items()):
        present = by_name.get(_words(past)) or _extended_by_graph(past)
        axis = info.axes.index("past") if "past" in info.axes else None
        only_new = present is not None and axis is not None and _only_new(model, past, present, axis)
        taken.add(present)
        name = present.name if present else None
        entries.append(CacheEntry(past.name, name, *_place(past, order), axis, only_new))
    for order, present in enumerate(value for value in by_name.values() if value not in taken):
        layer, kind = _place(present, order)
        entries.append(CacheEntry(None, present.name, layer, kind, None if RECURRENT.search(kind) else -2))
    return tuple(entries)


def _words(value: ir.Value) -> tuple[str, ...]:
    words = re.findall(
        r"[a-z]+|\d+", re.sub(r"key_values|(?<![a-z])kv(?![a-z])", "", str(value.name).lower())
    )
    words = [SPELLINGS.get(word, word) for word in words if word not in FILLERS]
    return (*filter(str.isdigit, words), *(word for word in words if not word.isdigit()))


def _place(value: ir.Value, order: int) -> tuple[int, str]:
    """The layer and the kind. Tensors whose names do not say take turns: key, value, key."""
    words = _words(value)
    kind = "_".join(word for word in words if not word.isdigit() and word != "decoder")
    if kind in ("key", "value") or RECURRENT.search(kind):
        return next((int(word) for word in words if word.isdigit()), 0), kind
    return order // 2, ("key", "value")[order % 2]


def _extended_by_graph(past: ir.Value) -> ir.Value | None:
    """The output that is this input with the new tokens added."""
    if past.shape and len(past.shape) >= 4:
        for node, index in readers(past, UNCHANGED):
            first = ATTENTION_PAST.get(operator(node))
            result = None
            if first is not None and index in (first, first + 1) and len(node.outputs) > 2:
                result = node.outputs[1 + index - first]
            elif operator(node) in ("Concat", *CACHE_WRITERS) and not index and _is_attended(node.outputs[0]):
                result = node.outputs[0]
            if result is not None and result.is_graph_output():
                return result
    return None


def _is_attended(value: ir.Value) -> bool:
    views = ("Transpose", "Unsqueeze", "Expand", "Reshape", "Mul", "Slice", *UNCHANGED)
    return any(
        operator(node) in ("MatMul", *ATTENTION_PAST) and index for node, index in readers(value, views)
    )


def _own_window(past: ir.Value) -> int | None:
    """GroupQueryAttention can keep a buffer of its window's size, which the caller only hands back."""
    nodes = (node for node in past.consumers() if node.attributes.get_int("sliding_window_cache"))
    return next((node.attributes.get_int("local_window_size") for node in nodes), None)


def _token_axis(past: ir.Value, info: TensorInfo) -> int | None:
    rank = len(info.shape)
    if RECURRENT.search(info.name.lower()) or rank < 2 or _own_window(past):
        return None
    for node, _ in readers(past, UNCHANGED):
        if operator(node) in ATTENTION_PAST:
            return 2
        if operator(node) in ("Concat", "TensorScatter"):
            return node.attributes.get_int("axis", -2) % rank
    dynamic = [axis for axis in range(1, rank) if info.shape[axis] is None]
    return dynamic[0] if len(dynamic) == 1 else rank - 2


def _only_new(model: ir.Model, past: ir.Value, present: ir.Value, axis: int) -> bool:
    """A present whose declared length counts the past is taken at its word, whatever the graph does."""
    if past.shape and present.shape and len(present.shape) == len(past.shape):
        before = past.shape[axis]
        after = present.shape[axis]
        totals = {str(v.shape[-1]) for v in model.graph.inputs if "mask" in str(v.name) and v.shape}
        symbols = re.findall(r"\w+", str(after))
        if not isinstance(after, int) and (str(after) in totals or str(before) in symbols):
            return False
    if _extended_by_graph(past) is present:
        return False
    return present not in downstream(model.graph, [past])


def _head_size(past: ir.Value, info: TensorInfo) -> int | None:
    for node, _ in readers(past, UNCHANGED):
        if operator(node) == "Concat":
            return next(filter(None, (_width(other) for other in node.inputs[1:])), None)
        if operator(node) in ATTENTION_PAST and (width := _width(node.inputs[0])):
            heads = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads") or 1
            # With no separate k and v, the first input holds all three.
            packed = 2 * (info.shape[1] or heads) if input_at(node, 1) is None else 0
            return width // (heads + packed)
    return None


def _width(value: ir.Value | None) -> int | None:
    """The length of the last axis: as declared, or as the projection behind the value makes it."""
    while value is not None:
        if value.shape and isinstance(value.shape[-1], int):
            return value.shape[-1]
        node = value.producer()
        if node is None or not node.inputs:
            return None
        if operator(node) == "com.microsoft:MatMulNBits":
            return node.attributes.get_int("N")
        if operator(node) == "Slice":
            return _width_of_slice(node)
        if operator(node) == "Split":
            return _width_of_part(node, value.index() or 0)
        if operator(node) == "Reshape" and node.inputs[1] is not None:
            shape = ir.convenience.get_const_tensor(node.inputs[1])
            if shape is not None and shape.size and shape.numpy()[-1] > 0:
                return int(shape.numpy()[-1])
        value = node.inputs[1] if operator(node) in PROJECTIONS else node.inputs[0]
    return None


def _width_of_part(split: ir.Node, index: int) -> int | None:
    given = input_at(split, 1)
    if given is not None and (sizes := ir.convenience.get_const_tensor(given)) is not None:
        return int(sizes.numpy()[index])
    whole = _width(split.inputs[0])
    return whole and whole // len(split.outputs)


def _width_of_slice(node: ir.Node) -> int | None:
    start, end, axis = (scalar_of(input_at(node, at)) for at in (1, 2, 3))
    whole = _width(node.inputs[0])
    if start is None or end is None or not whole:
        return None
    return len(range(whole)[int(start) : int(end)]) if axis in (-1, 2) else whole
