"""Which inputs and outputs are a decoder's cache, how they pair up, and how they are laid out."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from rope_export.onnx_files.dataflow import downstream
from rope_export.onnx_files.interface.signature import CROSS, CacheEntry, Role, TensorInfo
from rope_export.onnx_files.nodes import input_at, operator, readers, scalar_of
from rope_export.onnx_files.operator_groups import CACHE_WRITERS, GROUP_QUERY_ATTENTION, SPARSE_ATTENTION

CACHE_NAME = re.compile(r"past|present|cache|key_values|(^|_)kv(_|$)")
RECURRENT = re.compile(r"conv|ssm|recurrent|state|length|window")
CROSS_ATTENTION = re.compile("encoder|cross")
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
# These pass a tensor on with the same shape and meaning.
UNCHANGED = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear")
PROJECTIONS = ("MatMul", "MatMulInteger")
# The attention operators take a past of [batch, heads, tokens, head size].
TOKEN_AXIS = 2


def is_cache_name(name: object) -> bool:
    return bool(CACHE_NAME.search(str(name).lower()))


def is_past(value: ir.Value) -> bool:
    """Tell whether an input belongs to the cache. A counter or a flag does only if the file returns it."""
    if _extended_by_graph(value) is not None:
        return True
    outputs = value.graph.outputs if value.graph else ()
    is_returned = any(is_cache_name(output.name) and _words(output) == _words(value) for output in outputs)
    return is_cache_name(value.name) and (is_returned or len(value.shape or ()) > 2)


def is_written_in_place(past: ir.Value) -> bool:
    uses = readers(past, (*UNCHANGED, "Transpose", "Reshape"))
    return any(operator(node) in CACHE_WRITERS and index == 0 for node, index in uses)


def past_info(value: ir.Value, info: TensorInfo) -> TensorInfo:
    """Return `info` with a past's axes, and with the graph's head size if the file leaves that symbolic."""
    rank = len(info.shape)
    shape = list(info.shape)
    axes = [""] * rank

    token_axis = _token_axis(value, info)
    if token_axis is not None:
        axes[token_axis] = "source" if CROSS_ATTENTION.search(info.name) else "past"
    if window := _window_buffer_length(value):
        shape[TOKEN_AXIS] = shape[TOKEN_AXIS] or window

    # The first of the other dynamic axes is the batch.
    for axis in range(rank - 1):
        if shape[axis] is None and axis != token_axis:
            axes[axis] = "batch"
            break

    if rank and shape[-1] is None and not axes[-1]:
        shape[-1] = _head_size(value, info)
    return replace(info, axes=tuple(axes), shape=tuple(shape))


def with_shared_head_sizes(infos: Mapping[ir.Value, TensorInfo]) -> dict[ir.Value, TensorInfo]:
    """Give a head size that was found for one past to all whose last axis has the same name."""
    last_axis_names = {
        value: str(value.shape[-1]) for value, info in infos.items() if info.role == Role.PAST and value.shape
    }
    head_sizes = {}
    for value, name in last_axis_names.items():
        head_size = infos[value].shape[-1]
        if head_size and name != "None":
            head_sizes[name] = head_size

    completed = dict(infos)
    for value, name in last_axis_names.items():
        info = infos[value]
        if info.shape[-1] is None and name in head_sizes:
            completed[value] = replace(info, shape=(*info.shape[:-1], head_sizes[name]))
    return completed


def cache_entries(model: ir.Model, pasts: Mapping[ir.Value, TensorInfo]) -> tuple[CacheEntry, ...]:
    """Pair each past with its present, and add an entry for each present that has no past.

    Names count before the graph does, since callers wire a present to its past by name.
    """
    presents_by_words = {_words(value): value for value in model.graph.outputs if is_cache_name(value.name)}
    entries = []
    paired = set()
    for order, (past, info) in enumerate(pasts.items()):
        present = presents_by_words.get(_words(past)) or _extended_by_graph(past)
        axis = info.axes.index("past") if "past" in info.axes else None
        only_new = present is not None and axis is not None and _only_new(model, past, present, axis)
        paired.add(present)
        present_name = present.name if present else None
        layer, kind = _layer_and_kind(past, order)
        entries.append(CacheEntry(past.name, present_name, layer, kind, axis, only_new))

    unpaired = [value for value in presents_by_words.values() if value not in paired]
    for order, present in enumerate(unpaired):
        layer, kind = _layer_and_kind(present, order)
        axis = None if RECURRENT.search(kind) or kind.startswith(CROSS) else -2
        entries.append(CacheEntry(None, present.name, layer, kind, axis))
    return tuple(entries)


def _words(value: ir.Value) -> tuple[str, ...]:
    """Return the numbers and then the words of a name, in a form that a past and its present share.

    Both "past_key_values.0.key" and "present_k_0" give ("0", "key").
    """
    name = re.sub(r"key_values|(?<![a-z])kv(?![a-z])", "", str(value.name).lower())
    parts = [SPELLINGS.get(part, part) for part in re.findall(r"[a-z]+|\d+", name) if part not in FILLERS]
    numbers = [part for part in parts if part.isdigit()]
    words = [part for part in parts if not part.isdigit()]
    return (*numbers, *words)


def _layer_and_kind(value: ir.Value, order: int) -> tuple[int, str]:
    """Read the layer and the kind from a name. Tensors whose names do not say take turns: key, value, key."""
    words = _words(value)
    kind = "_".join(word for word in words if not word.isdigit() and word not in ("decoder", "self"))
    if CROSS_ATTENTION.search(kind) and kind.count("key") + kind.count("value") == 1:
        kind = f"{CROSS}{'key' if 'key' in kind else 'value'}"
    if kind in ("key", "value") or kind.startswith(CROSS) or RECURRENT.search(kind):
        numbers = [word for word in words if word.isdigit()]
        layer = int(numbers[0]) if numbers else 0
        return layer, kind
    return order // 2, "key" if order % 2 == 0 else "value"


def _extended_by_graph(past: ir.Value) -> ir.Value | None:
    """Return the output of the graph that is this input with the new tokens added, if there is one."""
    if not past.shape or len(past.shape) < 4:
        return None
    for node, index in readers(past, UNCHANGED):
        extended = _extended_by_node(node, index)
        if extended is not None and extended.is_graph_output():
            return extended
    return None


def _extended_by_node(node: ir.Node, index: int) -> ir.Value | None:
    """Return the output in which a node adds new tokens to its input at `index`, if it does."""
    keys_index = ATTENTION_PAST.get(operator(node))
    if keys_index is not None and index in (keys_index, keys_index + 1) and len(node.outputs) > 2:
        # The outputs are the attention's result, the present keys and the present values.
        return node.outputs[1 + index - keys_index]
    if operator(node) in ("Concat", *CACHE_WRITERS) and index == 0 and _is_attended(node.outputs[0]):
        return node.outputs[0]
    return None


def _is_attended(value: ir.Value) -> bool:
    """Tell whether a value serves as keys or values: a later operand of a product or of attention."""
    views = ("Transpose", "Unsqueeze", "Expand", "Reshape", "Mul", "Slice", *UNCHANGED)
    return any(
        operator(node) in ("MatMul", *ATTENTION_PAST) and index > 0 for node, index in readers(value, views)
    )


def _window_buffer_length(past: ir.Value) -> int | None:
    """Return the window's size where GroupQueryAttention keeps a buffer that the caller only hands back."""
    for node in past.consumers():
        if node.attributes.get_int("sliding_window_cache"):
            return node.attributes.get_int("local_window_size")
    return None


def _token_axis(past: ir.Value, info: TensorInfo) -> int | None:
    rank = len(info.shape)
    if RECURRENT.search(info.name.lower()) or rank < 2 or _window_buffer_length(past):
        return None
    for node, _ in readers(past, UNCHANGED):
        if operator(node) in ATTENTION_PAST:
            return TOKEN_AXIS
        if operator(node) in ("Concat", "TensorScatter"):
            return node.attributes.get_int("axis", -2) % rank
    dynamic = [axis for axis in range(1, rank) if info.shape[axis] is None]
    return dynamic[0] if len(dynamic) == 1 else rank - 2


def _only_new(model: ir.Model, past: ir.Value, present: ir.Value, axis: int) -> bool:
    """Tell whether a present holds only the new tokens."""
    # A present whose declared length counts the past is taken at its word, whatever the graph does.
    if _is_declared_to_count_past(model, past, present, axis):
        return False
    if _extended_by_graph(past) is present:
        return False
    return present not in downstream(model.graph, [past])


def _is_declared_to_count_past(model: ir.Model, past: ir.Value, present: ir.Value, axis: int) -> bool:
    """Tell whether a present's symbolic length is that of a mask, or mentions that of the past."""
    if not past.shape or not present.shape or len(present.shape) != len(past.shape):
        return False
    past_length = past.shape[axis]
    present_length = present.shape[axis]
    if isinstance(present_length, int):
        return False

    masks = [value for value in model.graph.inputs if "mask" in str(value.name)]
    mask_lengths = {str(mask.shape[-1]) for mask in masks if mask.shape}
    symbols = re.findall(r"\w+", str(present_length))
    return str(present_length) in mask_lengths or str(past_length) in symbols


def _head_size(past: ir.Value, info: TensorInfo) -> int | None:
    """Return a past's head size from the new keys or the queries that it meets."""
    for node, _ in readers(past, UNCHANGED):
        if operator(node) == "Concat":
            return _first_known_width(node.inputs[1:])
        if operator(node) in ATTENTION_PAST and (width := _width(node.inputs[0])):
            heads = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads") or 1
            if input_at(node, 1) is None:
                # With no separate k and v, the first input holds all three.
                kv_heads = info.shape[1] or heads
                heads += 2 * kv_heads
            return width // heads
    return None


def _first_known_width(values: Iterable[ir.Value | None]) -> int | None:
    for value in values:
        if width := _width(value):
            return width
    return None


def _width(value: ir.Value | None) -> int | None:
    """Return the length of the last axis: as declared, or as the projection behind the value makes it."""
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
    sizes_input = input_at(split, 1)
    sizes = None if sizes_input is None else ir.convenience.get_const_tensor(sizes_input)
    if sizes is not None:
        return int(sizes.numpy()[index])
    whole = _width(split.inputs[0])
    return None if whole is None else whole // len(split.outputs)


def _width_of_slice(node: ir.Node) -> int | None:
    start, end, axis = (scalar_of(input_at(node, index)) for index in (1, 2, 3))

    whole = _width(node.inputs[0])
    if start is None or end is None or not whole:
        return None
    return len(range(whole)[int(start) : int(end)]) if axis in (-1, 2) else whole
