"""Reads a file's graph and leaves the large tensors that it embeds on disk, until one is asked for.

Parsing such a file whole takes twice its size in memory, and the ONNX checker takes as much again.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from rope_export.onnx_files.protobuf_fields import (
    GRAPH_FIELD,
    INITIALIZER_FIELD,
    RAW_DATA_FIELD,
    Field,
    WireError,
    field_header,
    fields,
)

LEAST_BYTES_LEFT = 2**16
MOST_TENSOR_FIELDS = 64
# The raw data of these types is laid out as in NumPy.
PLAIN_TYPES = (
    ir.DataType.FLOAT,
    ir.DataType.FLOAT16,
    ir.DataType.BFLOAT16,
    ir.DataType.INT8,
    ir.DataType.UINT8,
)
# A tensor with any other field beside its raw data is read whole, so that the checker sees it as it is.
PLAIN_FIELDS = {"dims", "data_type", "name", "doc_string", "metadata_props", "data_location"}
# The ONNX checker looks for no file at a location that starts with "#".
LOCATION = "#embedded"


@dataclass(frozen=True)
class Skeleton:
    """A model whose large initializers are declared as external data."""

    path: Path
    # The serialised model.
    content: bytes
    # Where the data of each such initializer starts in the file, by its name.
    offsets: dict[str, int]

    def parse(self) -> ir.Model:
        model = ir.from_proto(onnx.load_from_string(self.content))
        ir.external_data.set_base_dir(model.graph, self.path.parent)
        return model

    def attach_data(self, model: ir.Model) -> None:
        """Make those initializers of a model from `parse` read the file when asked."""
        for name, offset in self.offsets.items():
            value = model.graph.initializers.get(name)
            tensor = value.const_value if value else None
            if value and isinstance(tensor, ir.ExternalTensor) and tensor.location == LOCATION:
                read = partial(_read_tensor, self.path.resolve(), offset, tensor)
                value.const_value = ir.LazyTensor(read, tensor.dtype, tensor.shape, cache=True, name=name)


def read_skeleton(path: Path) -> Skeleton | None:
    """Return the file's skeleton, or None if it embeds no large tensor or is damaged."""
    offsets: dict[str, int] = {}
    parts = []
    try:
        with path.open("rb") as file:
            for field in fields(file, 0, path.stat().st_size):
                if field.holds(GRAPH_FIELD):
                    graph = _graph_without_data(file, field, offsets)
                    parts += [field_header(GRAPH_FIELD, len(graph)), graph]
                else:
                    parts.append(field.read(file))
    except (WireError, DecodeError):  # Parsing the file whole says what is wrong with it.
        return None
    return Skeleton(path, b"".join(parts), offsets) if offsets else None


def _graph_without_data(file: BinaryIO, graph: Field, offsets: dict[str, int]) -> bytes:
    """Serialise the graph without the data of its large initializers, and add where that is to `offsets`."""
    parts = []
    for field in fields(file, graph.content, graph.end):
        is_large = field.holds(INITIALIZER_FIELD) and field.end - field.content >= LEAST_BYTES_LEFT
        declared = _declaration(file, field) if is_large else None
        if declared is None:
            parts.append(field.read(file))
            continue
        tensor, offset = declared
        offsets[tensor.name] = offset
        content = tensor.SerializeToString()
        parts += [field_header(INITIALIZER_FIELD, len(content)), content]
    return b"".join(parts)


def _declaration(file: BinaryIO, initializer: Field) -> tuple[onnx.TensorProto, int] | None:
    """Return a tensor as external data, with the offset of that. Return None unless it is plain and whole."""
    tensor_fields = []
    for field in fields(file, initializer.content, initializer.end):
        tensor_fields.append(field)
        # Numbers that are stored one by one would take minutes to walk through.
        if len(tensor_fields) > MOST_TENSOR_FIELDS:
            return None
    raw_fields = [field for field in tensor_fields if field.holds(RAW_DATA_FIELD)]
    if len(raw_fields) != 1:
        return None
    [raw] = raw_fields

    tensor = onnx.TensorProto.FromString(
        b"".join(field.read(file) for field in tensor_fields if field != raw)
    )
    field_names = {descriptor.name for descriptor, _ in tensor.ListFields()}
    if not field_names <= PLAIN_FIELDS or tensor.data_location or tensor.data_type not in PLAIN_TYPES:
        return None
    expected_bytes = math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize
    if raw.end - raw.content != expected_bytes:
        return None

    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=LOCATION)
    return tensor, raw.content


def _read_tensor(path: Path, offset: int, declared: ir.ExternalTensor) -> ir.TensorProtocol:
    data = np.fromfile(path, np.uint8, declared.nbytes, offset=offset)
    array = data.view(declared.dtype.numpy()).reshape(declared.shape.numpy())
    # An embedded tensor's array is read-only too.
    array.flags.writeable = False
    return ir.Tensor(array, declared.dtype, name=declared.name)
