"""Opens an ONNX file without its external weights, or says why it is not one."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import TopologicalSortPass

from rope_export.core.errors import RequestError, brief, summary
from rope_export.core.protection import will_read
from rope_export.onnx_files.nodes import all_nodes, read_by

MAX_FILE_BYTES = 2**31 - 1
# Smaller tensors are shapes and scalars, which shape inference must find inside the file.
SMALLEST_WEIGHT_BYTES = 1024
# The oldest in which Unsqueeze, Squeeze and Split take the inputs that the rewrites give them.
OLDEST_OPSET = 13
AGAIN = "Export, copy or download it again."


@dataclass
class OpenModel:
    """A model whose weights stay on disk in `folder`, so that parts of it are cheap to serialize and run."""

    model: ir.Model
    folder: Path
    was_unsorted: bool = False


def read_model(path: Path, needs_weights: bool = True) -> ir.Model:
    will_read([path])
    try:
        model = _parse(path)
        will_read(data_files(model))
        for tensor in external_tensors(model):
            _require_data(tensor, path.parent, needs_weights)
    except RequestError as error:
        raise error.within(path) from error
    return model


def _parse(path: Path) -> ir.Model:
    if not path.is_file():
        raise RequestError(
            "That is a folder." if path.is_dir() else "There is no such file.", "Name an .onnx file."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RequestError("The file is past ONNX's limit of 2 GB.", "Name the .onnx file, not its data.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise RequestError("The file is a Git LFS pointer, not the model.", "Run `git lfs pull`.")
        # Every writer puts field 1, the IR version, first.
        if not start.startswith(b"\x08"):
            raise RequestError(f"The file is {'not ONNX' if start else 'empty'}.", "Name an .onnx file.")
        with _collector_paused():
            model = ir.load(path, "protobuf")
    except OSError as error:
        raise RequestError(f"Cannot read the file: {error.strerror}.", "Check its permissions.") from error
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        cause = summary(error.__cause__ or error)
        raise RequestError(f"The file is truncated or damaged. {cause}", AGAIN) from error
    if not model.opset_imports or not model.graph.outputs:
        raise RequestError("The file is truncated: it has no graph or no opset.", AGAIN)
    # The standard domain has two names, and a graph may use none of its operators.
    model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx", OLDEST_OPSET))
    for value in (*model.graph.inputs, *model.graph.outputs):
        if not isinstance(value.type, ir.TensorType | None) or value.dtype == ir.DataType.STRING:
            raise RequestError(f"{value.name} is not a tensor of numbers.", "Give the backbone alone.")
    return model


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading makes no garbage, and the collector would walk the growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [attribute.value for node in all_nodes(model) for attribute in node.attributes.values()]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def _require_data(tensor: ir.ExternalTensor, folder: Path, needed: bool) -> None:
    name = brief(str(tensor.location))
    if "\0" in str(tensor.location) or not (data := (folder / tensor.location).resolve()).is_relative_to(
        folder.resolve()
    ):
        raise RequestError(
            f"Its external data {name} lies outside its folder.", "Put the data file itself beside the model."
        )
    if not needed:
        return
    if not data.is_file():
        remedy = "Put that file beside the model. `check --rope-only` does without it."
        raise RequestError(f"Its external data {name} is missing.", remedy)
    if is_absent(tensor):
        raise RequestError(f"Its external data {name} is truncated, or is a Git LFS pointer.", AGAIN)


def is_absent(tensor: ir.TensorProtocol) -> bool:
    if not isinstance(tensor, ir.ExternalTensor):
        return False
    end = (tensor.offset or 0) + (tensor.length or tensor.nbytes)
    return not os.path.isfile(tensor.path) or os.path.getsize(tensor.path) < end


def data_files(model: ir.Model) -> set[Path]:
    return {Path(tensor.path) for tensor in external_tensors(model)}


def opened(model: ir.Model, scratch: Path) -> OpenModel:
    """Embedded weights move to `scratch`. Their memory is free once the caller drops `model`."""
    unsorted = sort_nodes(model)
    if external := next(external_tensors(model), None):
        return OpenModel(model, Path(external.base_dir).resolve(), unsorted)
    ir.save(model, scratch / "model", "protobuf", "weights", SMALLEST_WEIGHT_BYTES)
    return OpenModel(ir.load(scratch / "model", "protobuf"), scratch, unsorted)


def sort_nodes(model: ir.Model) -> bool:
    """Whether they were out of order."""
    unsorted = any(map(_is_unsorted, model.graphs())) or any(map(_is_unsorted, model.functions.values()))
    try:
        if unsorted:
            TopologicalSortPass()(model)
    except ValueError as error:
        raise RequestError("The graph has a cycle.", AGAIN) from error
    return unsorted


def _is_unsorted(graph: ir.Graph | ir.Function) -> bool:
    """As some converters leave it."""
    order: dict[ir.Node | None, int] = {node: index for index, node in enumerate(graph)}
    return any(order.get(value.producer(), -1) >= order[node] for node in graph for value in read_by(node))
