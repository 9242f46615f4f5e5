"""What every runtime is given, and what it offers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.packing import Packing

# A serialized model, or the path of one that may have external data.
Content = bytes | Path
# A vendor's own error message is cut to this many characters.
MAX_MESSAGE_LENGTH = 500


@dataclass(frozen=True)
class Setup:
    """What a provider needs besides the graph."""

    chip: str = ""
    # Where `install` put the tool.
    folder: Path | None = None
    # Inputs at a small size and at a larger one, for a compiler that needs a range of shapes.
    examples: Sequence[Arrays] = ()


class Session:
    """A graph that a runtime has loaded. Making a session and running it both raise RunError."""

    # The nodes that a device's compiler leaves to the CPU, each as "name (operator)".
    left_on_cpu: Sequence[str] = ()

    def run(self, feeds: Arrays) -> Arrays:
        raise NotImplementedError

    def limit_loops(self, model: ir.Model) -> None:
        """Say which graph this is, to a session that can stop one whose Loop never ends."""


@contextmanager
def as_file(content: Content) -> Iterator[Path]:
    """Yield the path of a model. One that is given as bytes is written to a temporary file."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(content, bytes):
            path = Path(folder, "model.onnx")
            path.write_bytes(content)
            yield path
        else:
            yield content.resolve()


def interface(path: Path) -> tuple[list[str], list[onnx.ValueInfoProto]]:
    """Return the names of the inputs that are fed, and the outputs, for a tool that goes by their order."""
    graph = onnx.load(path, "protobuf", load_external_data=False).graph
    stored = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in stored], list(graph.output)


def as_declared(outputs: Sequence[onnx.ValueInfoProto], results: Sequence[Any]) -> Arrays:
    """Return a tool's results under the outputs' names, and in their types. Some tools have fewer types."""
    return {
        info.name: np.asarray(result, onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type))
        for info, result in zip(outputs, results, strict=True)
    }


class PackedSession(Session):
    """Takes and gives the heads first, around a graph that has them packed."""

    def __init__(self, session: Session, packing: Packing) -> None:
        self._session = session
        self._packing = packing

    def run(self, feeds: Arrays) -> Arrays:
        return self._packing.unpacked(self._session.run(self._packing.packed(feeds)))
