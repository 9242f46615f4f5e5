"""Holds a decoder to what its genai_config.json says: how far it is run, and how its tables are read."""

import tempfile
from dataclasses import replace
from pathlib import Path

from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.writing import write_draft
from rope_export.rewrite.rotations.joined_tables import with_table_chosen
from rope_export.verification.against import Against
from rope_export.verification.whole_file import Scope

JOINED_NOTE = (
    "Its genai_config.json says that the long table starts at row {:,}. "
    "A copy that chooses the table as that provider does was checked."
)


def within_context(
    file: OnnxFile, scope: Scope, against: Against, context_length: int
) -> tuple[OnnxFile, Scope]:
    """Return the file and the scope for a decoder that genai gives up to `context_length` tokens."""
    if scope.max_position is not None:
        return file, scope
    last = context_length - 1
    scope = replace(scope, context_length=context_length)
    wanted = against.position_range(max_position=None)
    if wanted is None or file.signature.capacity:
        return file, scope
    if last > wanted.last:
        return file, replace(scope, max_position=last)
    if last < wanted.last and file.signature.last_position is None:
        # Like any claim of a shorter range, this counts only if the file is shown to stop there.
        signature = replace(file.signature, last_position=last)
        return file.fed_by(replace(file.feeder, signature=signature)), scope
    return file, scope


def as_its_provider_runs(file: OnnxFile, long_table_start: int, scratch: Path | None) -> OnnxFile:
    """Return a copy that chooses between its joined tables. It is written if there is a `scratch`."""
    copy = with_table_chosen(file, long_table_start)
    if scratch is None:
        return copy
    path = Path(tempfile.mkdtemp(dir=scratch), "chosen.onnx")
    return copy.stored_at(write_draft(copy, path).path)
