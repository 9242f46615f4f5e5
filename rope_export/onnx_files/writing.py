"""Writes a whole model as a draft beside its destination, to be verified there and then moved into place."""

import gc
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from rope_export.core.errors import RequestError
from rope_export.onnx_files.external_data import load_nested_tensors
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.protobuf_fields import (
    GRAPH_FIELD,
    INITIALIZER_FIELD,
    RAW_DATA_FIELD,
    field_header,
)
from rope_export.onnx_files.reading import FIRST_BYTE, MAX_FILE_BYTES, SMALLEST_WEIGHT_BYTES
from rope_export.system.files import put_in_place, sha256_of, unmap_unreachable_files

# This leaves room for the graph itself beside the weights.
MAX_EMBEDDED_BYTES = MAX_FILE_BYTES - 2**26
# The data files that are written here have a hash of their content in their names.
DATA_NAME = re.compile(r".+\.[0-9a-f]{12}\.data")


@dataclass(frozen=True)
class Draft:
    """A model that is written but not yet in place, and its external data if it has any."""

    path: Path
    data: Path | None = None

    def move_to(self, path: Path) -> None:
        """Move the draft and its data into the draft of a folder."""
        if self.data:
            # Windows cannot rename the data while the sessions that verified it still map it.
            unmap_unreachable_files()
            self.data.rename(path.with_name(self.data.name))
        self.path.rename(path)

    def publish(self, destination: Path) -> list[str]:
        """Move the draft to `destination`, and return the paths that were written.

        The data's name holds its hash, so an older model keeps its own data until it is replaced.

        Raises:
            RequestError: There is external data, and `destination` is a link to another folder.
        """
        written = [str(destination)]
        if self.data and destination.resolve().parent != destination.parent.resolve():
            raise RequestError(
                f"{destination} links to another folder, where its external data could not be found.",
                "Name the file itself.",
            )
        with replacing_model(destination) as older:
            if self.data:
                # Windows cannot rename the data while the sessions that verified it still map it.
                unmap_unreachable_files()
                data = destination.resolve().with_name(self.data.name)
                put_in_place(self.data, data, mode_of=older[0] if older else None)
                written.append(str(data))
            put_in_place(self.path, destination)
        return written


@contextmanager
def replacing_model(path: Path) -> Iterator[list[Path]]:
    """Yield the data files that rope-export wrote for the older model at `path`.

    They are deleted afterwards, unless a model in the folder still needs them.
    """
    final = path.resolve()
    older_data = [
        file for file in final.parent.iterdir() if DATA_NAME.fullmatch(file.name) and _refers_to(final, file)
    ]
    yield older_data
    for data in older_data:
        if not any(_refers_to(other, data) for other in final.parent.iterdir()):
            data.unlink()


def _refers_to(model: Path, data: Path) -> bool:
    """Tell whether `model` is an ONNX file that holds the name of `data`."""
    if not model.is_file() or DATA_NAME.fullmatch(model.name):
        return False
    try:
        with model.open("rb") as file:
            if file.read(1) != FIRST_BYTE:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(os.fsencode(data.name)) >= 0
    except OSError:  # A model that cannot be read may need the data.
        return model.suffix == ".onnx"


def write_draft(file: OnnxFile, path: Path, external: bool = False, data_name: str | None = None) -> Draft:
    """Write a file to `path`. Its weights go beside it if they are too large, or if `external` is set.

    Without a `data_name`, the file of its weights is named after their hash.
    """
    model = file.model
    load_nested_tensors(model)
    weight_bytes = sum(
        value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value
    )
    if not external and weight_bytes <= MAX_EMBEDDED_BYTES:
        _write_embedded(model, path)
        return Draft(path)
    return Draft(path, _write_with_external_data(model, path, data_name))


def _write_with_external_data(model: ir.Model, path: Path, data_name: str | None) -> Path:
    """Write a model and its data file, and return the path of the data."""
    data = path.with_name(f"{path.name}.data")
    # Saving unmaps the data that was read, which fails while an array in a dropped cycle points into it.
    gc.collect()
    ir.save(model, path, "protobuf", data.name, SMALLEST_WEIGHT_BYTES)
    written = ir.load(path, "protobuf")
    load_nested_tensors(written)

    data = data.rename(path.with_name(data_name or f"{path.name}.{sha256_of(data)[:12]}.data"))

    proto = ir.to_proto(written)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = data.name
    path.write_bytes(proto.SerializeToString())
    return data


def _write_embedded(model: ir.Model, path: Path) -> None:
    """Write a model with its weights inside it, which are copied from file to file.

    Serializing the model in one call would hold its weights three times over.
    """
    proto = ir.to_proto(model)
    parts: list[bytes | ir.ExternalTensor] = []
    for tensor, value in zip(proto.graph.initializer, model.graph.initializers.values(), strict=True):
        parts += _initializer_field(tensor, value.const_value)
    proto.graph.ClearField("initializer")
    parts.insert(0, proto.graph.SerializeToString())
    proto.ClearField("graph")

    with path.open("wb") as file:
        file.writelines([proto.SerializeToString(), field_header(GRAPH_FIELD, sum(map(_length, parts)))])
        for part in parts:
            if isinstance(part, bytes):
                file.write(part)
            else:
                part.tofile(file)


def _initializer_field(
    proto: onnx.TensorProto, tensor: ir.TensorProtocol | None
) -> list[bytes | ir.ExternalTensor]:
    """Return the parts of one initializer's encoding. External data stays in its file until it is written."""
    data: list[bytes | ir.ExternalTensor] = []
    if isinstance(tensor, ir.ExternalTensor):
        proto.ClearField("external_data")
        proto.ClearField("data_location")
        data = [field_header(RAW_DATA_FIELD, _length(tensor)), tensor]
    parts = [proto.SerializeToString(), *data]
    return [field_header(INITIALIZER_FIELD, sum(map(_length, parts))), *parts]


def _length(part: bytes | ir.ExternalTensor) -> int:
    return len(part) if isinstance(part, bytes) else part.length or part.nbytes
