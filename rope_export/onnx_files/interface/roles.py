"""Infers a file's signature: from the model's description of its inputs, from names, and from the graph."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError
from rope_export.onnx_files.interface.cache_roles import (
    cache_entries,
    is_past,
    is_written_in_place,
    past_info,
    with_shared_head_sizes,
)
from rope_export.onnx_files.interface.graph_roles import roles_from_graph
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature, TensorInfo
from rope_export.onnx_files.metadata import recorded_last_position
from rope_export.onnx_files.nodes import all_nodes, fed_inputs, fixed_lengths, input_at, operator, readers
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION, ROW_LOOKUPS, SPARSE_ATTENTION

# The first that matches decides.
NAMES = {
    r"(^|[^a-z])cos([^a-z]|$)": Role.COS,
    r"(^|[^a-z])sin([^a-z]|$)": Role.SIN,
    r"^encoder_attention_mask": Role.ENCODER_MASK,
    r"mask|^att(entio)?n_bias": Role.MASK,
    r"cache_pos|input_pos": Role.CACHE_POSITIONS,
    r"use_cache": Role.USE_CACHE,
    r"^cu_seqlens$": Role.SEQUENCE_ENDS,
    r"seqlens_k": Role.LAST_INDEX,
    r"total_seq|nonpad": Role.TOTAL_LENGTH,
    r"past_(seq\w*_)?len|start_pos|write_ind": Role.PAST_LENGTH,
    r"position|(^|_)pos(_ids?)?$": Role.POSITIONS,
    r"grid": Role.GRID,
    r"image_sizes": Role.IMAGE_SIZES,
    r"token_type|segment_ids|logits_to_keep": Role.ZEROS,
    r"(input|token)s?_embed": Role.EMBEDDINGS,
    r"input_ids": Role.IDS,
}
# A multiple of both usual patch sizes, for a file that does not show its own.
ANY_PATCH = 112
# Qwen2-VL merges patches in blocks of 2 x 2.
MERGE = 2
NONPAD_INPUT = 6
DESCRIBE_THEM = "Describe the inputs with rope_export.Custom in file.py:function."


@dataclass(frozen=True)
class Description:
    """A model's own account of its inputs, by its own names and in its own order."""

    inputs: Mapping[str, TensorInfo]
    patch_size: int | None = None
    merge: int | None = None


def infer_signature(model: ir.Model, description: Description | None = None) -> Signature:
    """Raises RequestError if an input cannot be fed, or is none that `description` or a caller would give."""
    values = fed_inputs(model)
    roles = {value: _role(value) for value in values}
    named = description.inputs if description else {}
    unnamed = [
        v
        for v in values
        if roles[v] in (Role.DATA, Role.IDS) and not role_by_name(str(v.name)) and v.name not in named
    ]
    roles |= roles_from_graph(model, roles, unnamed)
    matches = _matches(roles, description) if description else {}
    roles |= {value: info.role for value, info in matches.items() if roles[value] != Role.EMBEDDINGS}
    unbatched = _unbatched(roles)
    infos = {
        value: _input_info(value, role, value in unbatched, matches.get(value))
        for value, role in roles.items()
    }
    inputs = list(with_shared_head_sizes(infos).values())
    pasts = [value for value, role in roles.items() if role == Role.PAST]
    cache = cache_entries(model, {value: inputs[values.index(value)] for value in pasts})
    presents = {entry.present for entry in cache}
    image = next((value for value, role in roles.items() if role == Role.PIXELS), None)
    return Signature(
        tuple(inputs),
        tuple(_output_info(value, value.name in presents) for value in model.graph.outputs),
        cache,
        patch_size=(description and description.patch_size) or (_patch_size(image) if image else 1),
        merge=(description and description.merge)
        or (MERGE if any("grid_thw" in i.name for i in inputs) else 1),
        vocab_size=min((rows for value in values if (rows := _table_rows(value, roles[value]))), default=2),
        last_position=recorded_last_position(model),
        attends_by_length=any(map(_attends_by_length, all_nodes(model))),
        counts_positions=any(map(_counts_positions, all_nodes(model))),
        scatters_cache=any(map(is_written_in_place, pasts)),
    )


def role_by_name(name: str) -> Role | None:
    return next((role for pattern, role in NAMES.items() if re.search(pattern, name.lower())), None)


def dimensions(value: ir.Value) -> tuple[int | None, ...]:
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        raise RequestError(
            f"The input {value.name} is not a tensor of known rank, so it cannot be fed.",
            "Export the model with a shape for each input.",
        )
    return fixed_lengths(value)


def _role(value: ir.Value) -> Role:
    name = str(value.name)
    rank = len(dimensions(value))
    floating = value.dtype is not None and value.dtype.is_floating_point()
    named = role_by_name(name)
    if named in (None, Role.POSITIONS) and is_past(value):
        return Role.PAST
    if named and not (named == Role.POSITIONS and floating and "embed" in name.lower()):
        return named
    if rank == 4 and (_first_convolution(value) or re.search("pixel|image", name.lower())):
        return Role.PIXELS
    return Role.IDS if not floating and _table_rows(value, Role.IDS) else Role.DATA


def _matches(roles: Mapping[ir.Value, Role], description: Description) -> dict[ir.Value, TensorInfo]:
    """The model's input behind each of the file's: by name, then by role, then by order."""
    matches = {
        value: description.inputs[str(value.name)] for value in roles if value.name in description.inputs
    }
    for by_role in (True, False):
        for wanted in (info for info in description.inputs.values() if info not in matches.values()):
            alike = (Role.IDS, Role.EMBEDDINGS) if wanted.role == Role.IDS else (wanted.role,)
            # A user's own input may be anything whose name did not give its role away.
            others = (
                (*CONTENT, Role.TABLES, Role.POSITIONS, Role.MASK) if wanted.role == Role.DATA else CONTENT
            )
            free = (
                value
                for value, role in roles.items()
                if value not in matches and role in (alike if by_role else others)
                if by_role or role in CONTENT or not role_by_name(str(value.name))
            )
            if value := next(free, None):
                matches[value] = wanted
    for value, role in roles.items():
        if value not in matches and role in (*CONTENT, Role.TABLES):
            raise RequestError(
                f"The file has an input {value.name} that is none of {', '.join(description.inputs)}.",
                DESCRIBE_THEM,
            )
    for value, wanted in matches.items():
        rank = len(wanted.axes) + (roles[value] == Role.EMBEDDINGS and wanted.role == Role.IDS)
        if wanted.role in CONTENT and len(dimensions(value)) != rank:
            raise RequestError(
                f"The file's input {value.name} is {value.shape}, and the model's {wanted.name} has "
                f"{len(wanted.axes)} axes.",
                "Name the model that the file was exported from.",
            )
    return matches


def _unbatched(roles: Mapping[ir.Value, Role]) -> set[ir.Value]:
    """Patches of all images in one sequence: with grid_thw, or with positions of `[tokens, 2]`."""
    tokens = [
        value.shape[0]
        for value, role in roles.items()
        if role == Role.POSITIONS and value.shape and dimensions(value)[1:] == (2,)
        if not any(_has_two_tokens(other, dimensions(value)[0]) for other in roles if roles[other] in CONTENT)
    ]
    is_one_sequence = Role.SEQUENCE_ENDS in roles.values() or any(
        "grid_thw" in str(role.name) for role in roles
    )
    if Role.IDS in roles.values() or not (tokens or is_one_sequence):
        return set()
    # The images of a batch may still share their positions.
    return {
        value
        for value in roles
        if not (
            value.shape
            and len(value.shape) == 3
            and value.shape[0] not in tokens
            and value.shape[1] in tokens
        )
    }


def _has_two_tokens(value: ir.Value, batch: int | None) -> bool:
    """Its positions are then `[batch, 2]`, which only looks like two axes."""
    shape = dimensions(value)
    return batch is not None and len(shape) > 2 and (shape[0], shape[-2]) == (batch, 2)


def _input_info(value: ir.Value, role: Role, flat: bool, described: TensorInfo | None) -> TensorInfo:
    assert value.dtype is not None
    shape = dimensions(value)
    if described and described.role == Role.DATA:
        role = Role.DATA
        axes = described.axes
    else:
        axes = (*_axes(role, shape, flat), *[""] * len(shape))[: len(shape)]
    info = TensorInfo(str(value.name), role, value.dtype.numpy(), axes, shape)
    info = past_info(value, info) if role == Role.PAST else info
    if described is None:
        return info
    says_where = role == Role.DATA and role_by_name(info.name) not in (None, *CONTENT)
    return replace(info, model_name=described.name, says_where=says_where)


def _axes(role: Role, shape: tuple[int | None, ...], flat: bool) -> tuple[str, ...]:
    rank = len(shape)
    if role == Role.PIXELS:
        return "batch", "channels", "height", "width"
    if role == Role.MASK:
        return {1: ("total",), 2: ("batch", "total"), 3: ("batch", "tokens", "total")}.get(
            rank, ("batch", "", "tokens", "total")
        )
    if role in (Role.COS, Role.SIN, Role.TABLES):
        # The tokens are the last axis before the columns, unless that one is only there to broadcast.
        middle = ("tokens", "") if rank == 4 and shape[2] == 1 != shape[1] else ("", "tokens")
        return {2: ("tokens",), 3: ("batch", "tokens")}.get(rank, ("batch", *middle))
    if role == Role.POSITIONS and rank == 3:
        return ("batch", "tokens", "axes") if shape[2] == 2 and shape[0] != 3 else ("axes", "batch", "tokens")
    if role == Role.POSITIONS and flat:
        return "tokens", "axes"
    if role in (Role.PAST_LENGTH, Role.TOTAL_LENGTH, Role.LAST_INDEX, Role.IMAGE_SIZES):
        return ("",) if shape[:1] == (1,) else ("batch",)
    if role == Role.SEQUENCE_ENDS:
        return ("ends",)
    if role in (Role.GRID, Role.USE_CACHE, Role.PAST):
        return ()
    if role == Role.DATA and rank == 4:
        return "batch", "heads", "tokens"
    if role in (Role.DATA, Role.IDS) and rank == 3 and not flat and shape[1] and shape[2] is None:
        # Channels or codebooks come first, as in audio.
        return "batch", "", "tokens"
    return ("tokens",) if rank == 1 or flat else ("batch", "tokens")


def _output_info(value: ir.Value, is_present: bool) -> TensorInfo:
    dtype = value.dtype.numpy() if value.dtype else np.dtype(np.float32)
    shape = fixed_lengths(value)
    return TensorInfo(str(value.name), Role.PRESENT if is_present else Role.OUTPUT, dtype, shape=shape)


def _attends_by_length(node: ir.Node) -> bool:
    name = operator(node)
    return name in (GROUP_QUERY_ATTENTION, SPARSE_ATTENTION) or (
        name == "Attention" and input_at(node, NONPAD_INPUT) is not None
    )


def _counts_positions(node: ir.Node) -> bool:
    return operator(node) == GROUP_QUERY_ATTENTION and bool(node.attributes.get_int("do_rotary"))


def _first_convolution(value: ir.Value) -> ir.Node | None:
    """Through the few steps that normalise an image."""
    steps = ("Cast", "Sub", "Div", "Mul", "QuantizeLinear", "DequantizeLinear")
    return next((node for node, _ in readers(value, steps) if operator(node) == "Conv"), None)


def _patch_size(image: ir.Value) -> int:
    convolution = _first_convolution(image)
    if convolution is None:
        return ANY_PATCH
    stride = max(convolution.attributes.get_ints("strides") or [1])
    kernel = convolution.inputs[1].shape if convolution.inputs[1] else None
    # Overlapping windows mean a stem that goes on shrinking the image.
    return stride if kernel is None or kernel[-1] == stride else math.lcm(stride, 32)


def _table_rows(value: ir.Value, role: Role) -> int | None:
    """Those of the embedding table that `value` indexes."""
    uses = readers(value, ("Cast", "Reshape", "Identity")) if role == Role.IDS else ()
    shapes = [
        node.inputs[0].shape for node, at in uses if operator(node) in ROW_LOOKUPS and at and node.inputs[0]
    ]
    return min((s[0] for s in shapes if s and len(s) == 2 and isinstance(s[0], int)), default=None)
