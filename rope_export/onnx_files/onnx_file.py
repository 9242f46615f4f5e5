"""An ONNX file as one value: its graph, where its weights are, and how it is fed."""

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import onnx_ir as ir

from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.file_kinds import FileKind, kind_of
from rope_export.onnx_files.interface.roles import infer_signature
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.metadata import recorded_last_position


class OnnxFile:
    """A model whose weights stay on disk, so that its graph is cheap to copy, edit and serialize.

    Attributes:
        model: The graph.
        folder: The folder of its external data. None if it has none, or if that is not to be read.
        content: The path or the bytes that a runtime loads. None until a copy or an edit has been written.
        was_unsorted: Whether its nodes were out of order on disk.
    """

    def __init__(
        self, model: ir.Model, folder: Path | None = None, content: bytes | Path | None = None
    ) -> None:
        self.model = model
        self.folder = folder
        self.content = content
        self.was_unsorted = False

    @cached_property
    def feeder(self) -> Feeder:
        """Return the file's feeder. It follows the file alone, until one that knows more is assigned.

        Raises:
            RequestError: The role of an input cannot be inferred.
        """
        return Feeder(infer_signature(self.model))

    @property
    def signature(self) -> Signature:
        return self.feeder.signature

    @property
    def kind(self) -> FileKind:
        return kind_of(self.model, self.signature)

    def fed_by(self, feeder: Feeder) -> Self:
        """Return the same file with another feeder."""
        other = copy.copy(self)
        other.feeder = feeder
        return other

    def stored_at(self, path: Path) -> Self:
        """Return the same file once it has been written to `path`."""
        other = copy.copy(self)
        other.content = path
        return other

    def with_model(self, model: ir.Model, folder: Path | None = None) -> Self:
        """Return a file with another graph and the same inputs. `folder` is for one with other weights."""
        other = copy.copy(self)
        other.model = model
        other.folder = folder or self.folder
        other.content = None
        return other

    def clone(self) -> Self:
        """Return a copy whose graph can be edited. It shares the weights."""
        return self.with_model(self.model.clone())

    def follow_recorded_range(self) -> None:
        """Take over the last position that an edit has recorded in the metadata."""
        signature = replace(self.signature, last_position=recorded_last_position(self.model))
        self.feeder = replace(self.feeder, signature=signature)
