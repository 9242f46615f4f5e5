"""Infers a file's signature: from the model's description of its inputs, from names, and from the graph."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError
from rope_export.core.images import RGB
from rope_export.onnx_files.interface.cache_roles import (
    cache_entries,
    is_past,
    is_written_in_place,
    past_info,
    with_shared_head_sizes,
)
from rope_export.onnx_files.interface.graph_roles import roles_from_graph
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature, TensorInfo
from rope_export.onnx_files.metadata import PADDING, RIGHT_ONLY, recorded_last_position
from rope_export.onnx_files.nodes import all_nodes, fed_inputs, fixed_lengths, input_at, operator, readers
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION, ROW_LOOKUPS, SPARSE_ATTENTION

# Patterns for the names of inputs. The first that matches decides.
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
ENCODER_STATES = re.compile("^encoder_(hidden_states?|outputs?|last_hidden_state)$")
# A multiple of both usual patch sizes, for a file that does not show its own.
ANY_PATCH = 112
# Qwen2-VL merges patches in blocks of 2 x 2.
MERGE = 2
# A convolutional stem is taken to shrink each side of an image by this factor.
STEM_STRIDE = 32
# Ids are drawn below this where no embedding table shows the size of the vocabulary.
DEFAULT_VOCAB_SIZE = 2
# The input of the standard Attention operator that takes each row's number of real tokens.
NONPAD_INPUT = 6
DESCRIBE_THEM = "Describe the inputs with rope_export.Custom in file.py:function."


@dataclass(frozen=True)
class Description:
    """A model's own account of its inputs, by its own names and in its own order."""

    inputs: Mapping[str, TensorInfo]
    patch_size: int | None = None
    merge: int | None = None


def infer_signature(model: ir.Model, description: Description | None = None) -> Signature:
    """Work out what each input and output of a file is for.

    Args:
        model: The file's graph.
        description: The inputs of the model that the file was exported from, if that is known.

    Raises:
        RequestError: An input cannot be fed, or is none that `description` or a caller would give.
    """
    roles = _roles_from_file(model, description)
    matches = _matches(roles, description) if description else {}
    roles |= {value: info.role for value, info in matches.items() if roles[value] != Role.EMBEDDINGS}

    unbatched = _unbatched(roles)
    infos = {
        value: _input_info(value, role, value in unbatched, matches.get(value))
        for value, role in roles.items()
    }
    infos = with_shared_head_sizes(infos)
    if not {Role.IDS, Role.EMBEDDINGS}.isdisjoint(roles.values()):
        infos = {value: _with_source_axis(info) for value, info in infos.items()}

    pasts = {value: infos[value] for value, role in roles.items() if role == Role.PAST}
    cache = cache_entries(model, pasts)
    presents = {entry.present for entry in cache}

    return Signature(
        tuple(infos.values()),
        tuple(_output_info(value, value.name in presents) for value in model.graph.outputs),
        cache,
        patch_size=_patch_size(roles, description),
        merge=_merge(roles, description),
        vocab_size=_vocab_size(roles),
        last_position=recorded_last_position(model),
        attends_by_length=any(map(_attends_by_length, all_nodes(model))),
        refuses_left_padding=model.metadata_props.get(PADDING) == RIGHT_ONLY,
        counts_positions=any(map(_counts_positions, all_nodes(model))),
        scatters_cache=any(map(is_written_in_place, pasts)),
    )


def role_by_name(name: str) -> Role | None:
    for pattern, role in NAMES.items():
        if re.search(pattern, name.lower()):
            return role
    return None


def dimensions(value: ir.Value) -> tuple[int | None, ...]:
    """Return an input's shape, with None for a dynamic axis. Raise RequestError if its rank is not known."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        raise RequestError(
            f"The input {value.name} is not a tensor of known rank, so it cannot be fed.",
            "Export the model with a shape for each input.",
        )
    return fixed_lengths(value)


def _roles_from_file(model: ir.Model, description: Description | None) -> dict[ir.Value, Role]:
    """Return each input's role from its name and type, or from the graph where the name says nothing."""
    roles = {value: _role(value) for value in fed_inputs(model)}
    described = description.inputs if description else {}
    unnamed = [
        value
        for value, role in roles.items()
        if role in (Role.DATA, Role.IDS) and not role_by_name(str(value.name)) and value.name not in described
    ]
    return roles | roles_from_graph(model, roles, unnamed)


def _role(value: ir.Value) -> Role:
    name = str(value.name)
    rank = len(dimensions(value))
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    named_role = role_by_name(name)

    # TorchScript's exporter hands out names in order, so a flag may have the name of any argument.
    if rank == 0 and value.dtype == ir.DataType.BOOL and named_role != Role.USE_CACHE:
        return Role.FLAG
    if named_role in (None, Role.POSITIONS) and is_past(value):
        return Role.PAST
    is_position_embedding = named_role == Role.POSITIONS and is_float and "embed" in name.lower()
    if named_role and not is_position_embedding:
        return named_role
    if rank == 4 and (_first_convolution(value) or re.search("pixel|image", name.lower())):
        return Role.PIXELS
    return Role.IDS if not is_float and _embedding_rows(value) else Role.DATA


def _matches(roles: Mapping[ir.Value, Role], description: Description) -> dict[ir.Value, TensorInfo]:
    """Find the model's input behind each of the file's: by name, then by role, then by order."""
    matches = {
        value: description.inputs[str(value.name)] for value in roles if value.name in description.inputs
    }
    for fits in (_has_role_of, _could_be):
        for wanted in description.inputs.values():
            if wanted in matches.values():
                continue
            for value, role in roles.items():
                if value not in matches and fits(value, role, wanted):
                    matches[value] = wanted
                    break

    _require_content_matched(roles, matches, description)
    _require_same_ranks(roles, matches)
    return matches


def _has_role_of(value: ir.Value, role: Role, wanted: TensorInfo) -> bool:
    if wanted.role == Role.IDS:
        return role in (Role.IDS, Role.EMBEDDINGS)
    return role == wanted.role


def _could_be(value: ir.Value, role: Role, wanted: TensorInfo) -> bool:
    """Tell whether a file's input could be the model's input `wanted`, though their roles differ."""
    if role in CONTENT:
        return True
    # A user's own input may be anything whose name did not give its role away.
    return (
        wanted.role == Role.DATA
        and role in (Role.TABLES, Role.POSITIONS, Role.MASK)
        and not role_by_name(str(value.name))
    )


def _require_content_matched(
    roles: Mapping[ir.Value, Role], matches: Mapping[ir.Value, TensorInfo], description: Description
) -> None:
    for value, role in roles.items():
        if value not in matches and role in (*CONTENT, Role.TABLES):
            raise RequestError(
                f"The file has an input {value.name} that is none of {', '.join(description.inputs)}.",
                DESCRIBE_THEM,
            )


def _require_same_ranks(roles: Mapping[ir.Value, Role], matches: Mapping[ir.Value, TensorInfo]) -> None:
    for value, wanted in matches.items():
        rank = len(wanted.axes)
        if roles[value] == Role.EMBEDDINGS and wanted.role == Role.IDS:
            rank += 1
        if wanted.role in CONTENT and len(dimensions(value)) != rank:
            raise RequestError(
                f"The file's input {value.name} is {value.shape}, and the model's {wanted.name} has "
                f"{len(wanted.axes)} axes.",
                "Name the model that the file was exported from.",
            )


def _unbatched(roles: Mapping[ir.Value, Role]) -> set[ir.Value]:
    """Return the inputs that have no batch axis, because the patches of all images form one sequence.

    Such a file takes grid_thw, the ends of its sequences, or positions of `[tokens, 2]`.
    """
    token_dims = _token_dims_of_flat_positions(roles)
    is_one_sequence = Role.SEQUENCE_ENDS in roles.values() or _takes_grid_thw(roles)
    if Role.IDS in roles.values() or not (token_dims or is_one_sequence):
        return set()
    # The images of a batch may still share their positions.
    return {value for value in roles if not _has_batch_before_tokens(value, token_dims)}


def _token_dims_of_flat_positions(roles: Mapping[ir.Value, Role]) -> list[int | ir.SymbolicDim]:
    """Return the first axis of each input of positions that is `[tokens, 2]`."""
    content = [value for value, role in roles.items() if role in CONTENT]
    token_dims = []
    for value, role in roles.items():
        if role == Role.POSITIONS and value.shape and dimensions(value)[1:] == (2,):
            rows = dimensions(value)[0]
            if not any(_has_two_tokens(other, rows) for other in content):
                token_dims.append(value.shape[0])
    return token_dims


def _has_batch_before_tokens(value: ir.Value, token_dims: list[int | ir.SymbolicDim]) -> bool:
    shape = value.shape
    if not shape or len(shape) != 3:
        return False
    return shape[0] not in token_dims and shape[1] in token_dims


def _takes_grid_thw(inputs: Iterable[ir.Value]) -> bool:
    return any("grid_thw" in str(value.name) for value in inputs)


def _has_two_tokens(value: ir.Value, batch: int | None) -> bool:
    """Tell whether content has two tokens a row. Its positions of `[batch, 2]` only look like two axes."""
    shape = dimensions(value)
    return batch is not None and len(shape) > 2 and (shape[0], shape[-2]) == (batch, 2)


def _input_info(value: ir.Value, role: Role, is_unbatched: bool, described: TensorInfo | None) -> TensorInfo:
    assert value.dtype is not None
    shape = dimensions(value)
    if described and described.role == Role.DATA:
        role = Role.DATA
        axes = described.axes
    else:
        axes = _leading_axes(role, shape, is_unbatched)[: len(shape)]
        axes += ("",) * (len(shape) - len(axes))

    info = TensorInfo(str(value.name), role, value.dtype.numpy(), axes, shape)
    if role == Role.PAST:
        info = past_info(value, info)
    if described is None:
        return info
    says_where = role == Role.DATA and role_by_name(info.name) not in (None, *CONTENT)
    return replace(info, model_name=described.name, says_where=says_where)


def _with_source_axis(info: TensorInfo) -> TensorInfo:
    """Return a decoder's input with the axis "source", if it takes an encoder's states or their mask."""
    is_states = info.role == Role.DATA and ENCODER_STATES.search(info.name) and len(info.shape) == 3
    is_mask = info.role == Role.ENCODER_MASK and len(info.shape) == 2
    if info.is_described or not (is_states or is_mask):
        return info
    return replace(info, axes=("batch", "source", "")[: len(info.shape)])


def _leading_axes(role: Role, shape: tuple[int | None, ...], is_unbatched: bool) -> tuple[str, ...]:
    """Return the roles of an input's first axes. The caller cuts or pads them to its rank."""
    rank = len(shape)
    if role == Role.PIXELS and shape[-1] == RGB and shape[1] not in (1, RGB):
        return "batch", "height", "width", "channels"
    if role == Role.PIXELS:
        return "batch", "channels", "height", "width"
    if role == Role.MASK:
        return _mask_axes(rank)
    if role in (Role.COS, Role.SIN, Role.TABLES):
        return _table_axes(shape)
    if role == Role.POSITIONS and rank == 3:
        return ("batch", "tokens", "axes") if shape[2] == 2 and shape[0] != 3 else ("axes", "batch", "tokens")
    if role == Role.POSITIONS and is_unbatched:
        return "tokens", "axes"
    if role in (Role.PAST_LENGTH, Role.TOTAL_LENGTH, Role.LAST_INDEX, Role.IMAGE_SIZES):
        return ("",) if shape[:1] == (1,) else ("batch",)
    if role == Role.SEQUENCE_ENDS:
        return ("ends",)
    if role in (Role.GRID, Role.USE_CACHE, Role.PAST):
        return ()
    if role == Role.DATA and rank == 4:
        return "batch", "heads", "tokens"
    if role in (Role.DATA, Role.IDS) and rank == 3 and not is_unbatched and shape[1] and shape[2] is None:
        # Channels or codebooks come first, as in audio.
        return "batch", "", "tokens"
    return ("tokens",) if rank == 1 or is_unbatched else ("batch", "tokens")


def _mask_axes(rank: int) -> tuple[str, ...]:
    if rank == 1:
        return ("total",)
    if rank == 2:
        return "batch", "total"
    if rank == 3:
        return "batch", "tokens", "total"
    return "batch", "", "tokens", "total"


def _table_axes(shape: tuple[int | None, ...]) -> tuple[str, ...]:
    if len(shape) == 2:
        return ("tokens",)
    if len(shape) == 3:
        return "batch", "tokens"
    # The tokens are the last axis before the columns, unless that one is only there to broadcast.
    if len(shape) == 4 and shape[2] == 1 and shape[1] != 1:
        return "batch", "tokens", ""
    return "batch", "", "tokens"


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
    """Return the Conv that reads a value, past the few steps that normalise an image."""
    steps = ("Cast", "Sub", "Div", "Mul", "QuantizeLinear", "DequantizeLinear", "Transpose")
    return next((node for node, _ in readers(value, steps) if operator(node) == "Conv"), None)


def _patch_size(roles: Mapping[ir.Value, Role], description: Description | None) -> int:
    """Return the patch size that the model states, or else that of the file's first image."""
    if description and description.patch_size:
        return description.patch_size
    images = [value for value, role in roles.items() if role == Role.PIXELS]
    if not images:
        return 1

    convolution = _first_convolution(images[0])
    if convolution is None:
        return ANY_PATCH
    stride = max(convolution.attributes.get_ints("strides") or [1])
    kernel = convolution.inputs[1].shape if convolution.inputs[1] else None
    # Overlapping windows mean a stem that goes on shrinking the image.
    return stride if kernel is None or kernel[-1] == stride else math.lcm(stride, STEM_STRIDE)


def _merge(inputs: Iterable[ir.Value], description: Description | None) -> int:
    """Return the side of the blocks in which patches are merged."""
    if description and description.merge:
        return description.merge
    return MERGE if _takes_grid_thw(inputs) else 1


def _vocab_size(roles: Mapping[ir.Value, Role]) -> int:
    """Return a bound for ids that every embedding table can take."""
    row_counts = [_embedding_rows(value) for value, role in roles.items() if role == Role.IDS]
    return min(filter(None, row_counts), default=DEFAULT_VOCAB_SIZE)


def _embedding_rows(ids: ir.Value) -> int | None:
    """Return the number of rows of the smallest embedding table that `ids` indexes."""
    row_counts = []
    for node, index in readers(ids, ("Cast", "Reshape", "Identity")):
        if operator(node) in ROW_LOOKUPS and index > 0 and node.inputs[0]:
            shape = node.inputs[0].shape
            if shape and len(shape) == 2 and isinstance(shape[0], int):
                row_counts.append(shape[0])
    return min(row_counts, default=None)
