"""What a file records about itself in `metadata_props`. docs/formats.md describes the keys."""

import hashlib
import json
import re
from collections.abc import Mapping

import onnx_ir as ir

from rope_export.core.images import ImageEnds, Normalization, parse_layers

FORMAT = 1
VALID_RANGE = "rope_export.valid_range"
GRAPH_KIND = "rope_export.graph"
WEIGHTS = "rope_export.weights"
RANDOM = "random"
# These two stand in the graph's own metadata, since `fix` keeps the model's as it is.
WRITTEN_BY = "rope_export.written_by"
STRUCTURE = "rope_export.structure"
PADDING = "rope_export.padding"
RIGHT_ONLY = "right"
NORMALIZE = "rope_export.normalize"
LAYERS = "rope_export.layers"


def position_range(max_position: int | None) -> dict[str, object]:
    return {} if max_position is None else {"min_position": 0, "max_position": max_position}


def graph_metadata(target: str, graph: str, dtype: str, valid: Mapping[str, object]) -> dict[str, str]:
    """Return the metadata of an exported RoPE graph. `graph` is its kind, and `valid` its valid range."""
    return {
        "rope_export.format": str(FORMAT),
        "rope_export.target": target,
        GRAPH_KIND: graph,
        "rope_export.dtype": dtype,
        VALID_RANGE: json.dumps(valid),
    }


def record_last_position(model: ir.Model, last: int) -> None:
    model.metadata_props[VALID_RANGE] = json.dumps(position_range(last))


def recorded_grid(model: ir.Model) -> tuple[int, int] | None:
    valid_range = model.metadata_props.get(VALID_RANGE, "")
    match = re.search(r'"grid": \[([1-9]\d{0,6}), ([1-9]\d{0,6})\]', valid_range)
    return (int(match[1]), int(match[2])) if match else None


def recorded_last_position(model: ir.Model) -> int | None:
    valid_range = model.metadata_props.get(VALID_RANGE, "")
    match = re.search(r'"max_position": (\d{1,12})\b', valid_range)
    return int(match[1]) if match else None


def record_image_ends(model: ir.Model, ends: ImageEnds) -> None:
    if ends.normalization:
        model.metadata_props[NORMALIZE] = str(ends.normalization)
    if ends.layers:
        model.metadata_props[LAYERS] = ",".join(map(str, ends.layers))


def recorded_image_ends(model: ir.Model) -> ImageEnds:
    """Return the --normalize and --layers that a file was written with. Raises RequestError if damaged."""
    normalize = model.metadata_props.get(NORMALIZE)
    layers = model.metadata_props.get(LAYERS)
    return ImageEnds(
        Normalization.parse(normalize) if normalize else None, parse_layers([layers]) if layers else ()
    )


def record_writer(model: ir.Model, command: str) -> None:
    """Record which command wrote the model. Call this last, when the graph no longer changes."""
    model.graph.metadata_props.update({WRITTEN_BY: command, STRUCTURE: structure_digest(model)})


def structure_digest(model: ir.Model) -> str:
    """Return a hash of the graph's operators, and of the types and sizes of its initializers.

    Other tools keep the metadata when they quantize, convert or edit a graph. The hash shows that they did.
    """
    operators = [node.op_type for node in model.graph.all_nodes()]
    tensors = (value.const_value for value in model.graph.initializers.values())
    constants = sorted((int(tensor.dtype), tensor.size) for tensor in tensors if tensor is not None)
    return hashlib.sha256(repr((operators, constants)).encode()).hexdigest()[:16]


def has_random_weights(model: ir.Model) -> bool:
    return model.metadata_props.get(WEIGHTS) == RANDOM
