"""Recognises the ONNX files that each command wrote, so that it replaces no others."""

from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from rope_export.onnx_files.metadata import STRUCTURE, WRITTEN_BY, structure_digest
from rope_export.onnx_files.reading import MAX_FILE_BYTES
from rope_export.system.protection import OutputKind


def written_by(command: str) -> OutputKind:
    """Return the kind of output that is a file as this command wrote it, unchanged since."""
    return OutputKind(f"a file as `rope-export {command}` wrote it", partial(_was_written_by, command))


def _was_written_by(command: str, path: Path) -> bool:
    if path.stat().st_size > MAX_FILE_BYTES:
        return False
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return False
    metadata = {entry.key: entry.value for entry in model.graph.metadata_props}
    if metadata.get(WRITTEN_BY) != command:
        return False
    return metadata.get(STRUCTURE) == structure_digest(ir.from_proto(model))
