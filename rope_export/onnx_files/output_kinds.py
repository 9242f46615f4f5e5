"""Recognises the ONNX files that each command wrote, so that it replaces no others."""

from functools import partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from rope_export.core.protection import OutputKind
from rope_export.onnx_files.metadata import GRAPH_KIND, WRITTEN_BY
from rope_export.onnx_files.reading import MAX_FILE_BYTES

COMMAND_OF_GRAPH = {"apply": "export", "tables": "export", "model": "backbone"}


def written_by(command: str) -> OutputKind:
    return OutputKind(f"a file that `rope-export {command}` wrote", partial(_was_written_by, command))


def _was_written_by(command: str, path: Path) -> bool:
    if path.stat().st_size > MAX_FILE_BYTES:
        return False
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return False
    metadata = {entry.key: entry.value for entry in (*model.metadata_props, *model.graph.metadata_props)}
    return metadata.get(WRITTEN_BY, COMMAND_OF_GRAPH.get(metadata.get(GRAPH_KIND, ""))) == command
