"""Writes a whole model as a draft beside its destination, to be verified there and then moved into place."""

import gc
import hashlib
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import external_data_helper

from rope_export.core.errors import RequestError
from rope_export.onnx_files.external_data import load_nested_tensors
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.reading import MAX_FILE_BYTES, SMALLEST_WEIGHT_BYTES
from rope_export.system.files import put_in_place, unmap_unreachable_files

# Room for the graph itself beside the weights.
MAX_EMBEDDED_BYTES = MAX_FILE_BYTES - 2**26
GRAPH_FIELD = 7
INITIALIZER_FIELD = 5
DATA_NAME = re.compile(r".+\.[0-9a-f]{12}\.data")


@dataclass(frozen=True)
class Draft:
    path: Path
    data: Path | None = None

    def publish(self, destination: Path) -> list[str]:
        """The data's name holds its hash, so an older model keeps its own until it is replaced."""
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
    """Gives the older model's data files of ours, and deletes them afterwards unless a model needs them."""
    final = path.resolve()
    older = [
        each for each in final.parent.iterdir() if DATA_NAME.fullmatch(each.name) and _refers_to(final, each)
    ]
    yield older
    for each in older:
        if not any(_refers_to(other, each) for other in final.parent.iterdir()):
            each.unlink()


def _refers_to(model: Path, data: Path) -> bool:
    if not model.is_file() or DATA_NAME.fullmatch(model.name):
        return False
    try:
        with model.open("rb") as file:
            if file.read(1) != b"\x08":
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(os.fsencode(data.name)) >= 0
    except OSError:  # it may, for all that is known
        return model.suffix == ".onnx"


def write_draft(file: OnnxFile, path: Path, external: bool = False) -> Draft:
    assert file.folder is not None
    model = file.model
    load_nested_tensors(model)
    weights = sum(
        value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value
    )
    if not external and weights <= MAX_EMBEDDED_BYTES:
        _write_embedded(ir.to_proto(model), file.folder, path)
        return Draft(path)
    data = path.with_name(f"{path.name}.data")
    # Saving unmaps the data that was read, which fails while an array in a dropped cycle points into it.
    gc.collect()
    ir.save(model, path, "protobuf", data.name, SMALLEST_WEIGHT_BYTES)
    written = ir.load(path, "protobuf")
    load_nested_tensors(written)
    with data.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    data = data.rename(path.with_name(f"{path.name}.{digest[:12]}.data"))
    proto = ir.to_proto(written)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        entry.value = data.name if entry.key == "location" else entry.value
    path.write_bytes(proto.SerializeToString())
    return Draft(path, data)


def _write_embedded(proto: onnx.ModelProto, folder: Path, path: Path) -> None:
    """One tensor at a time: serializing the model in one call would hold its weights three times over."""
    graph = onnx.GraphProto()
    graph.CopyFrom(proto.graph)
    graph.ClearField("initializer")
    with tempfile.TemporaryFile(dir=path.parent) as body, path.open("wb") as file:
        body.write(graph.SerializeToString())
        for reference in proto.graph.initializer:
            tensor = onnx.TensorProto()
            tensor.CopyFrom(reference)
            if external_data_helper.uses_external_data(tensor):
                external_data_helper.load_external_data_for_tensor(tensor, str(folder))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
            content = tensor.SerializeToString()
            body.writelines([_field_header(INITIALIZER_FIELD, len(content)), content])
        proto.ClearField("graph")
        file.writelines([proto.SerializeToString(), _field_header(GRAPH_FIELD, body.tell())])
        body.seek(0)
        shutil.copyfileobj(body, file)


def _field_header(number: int, length: int) -> bytes:
    """Protobuf's tag of a length-delimited field, then the length in groups of seven bits."""
    groups = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])
