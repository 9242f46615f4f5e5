"""Opens an ONNX file without its external weights, or says why it is not one."""

import os
import shutil
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import TopologicalSortPass

from rope_export.core.errors import RequestError, brief, summary
from rope_export.onnx_files.external_data import (
    absence_of,
    data_files,
    external_tensors,
    follow_links,
    is_absent,
    is_linked,
)
from rope_export.onnx_files.nodes import read_by
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.skeleton import Skeleton, read_skeleton
from rope_export.onnx_files.soundness import DamagedError, require_sound
from rope_export.system.files import is_lfs_pointer, require_utf8
from rope_export.system.garbage_collector import collector_paused
from rope_export.system.hub_cache import blob_folders
from rope_export.system.protection import will_read

MAX_FILE_BYTES = 2**31 - 1
# Smaller tensors are shapes and scalars, which shape inference must find inside the file.
SMALLEST_WEIGHT_BYTES = 1024
# The oldest opset in which Unsqueeze, Squeeze and Split take the inputs that the rewrites give them.
OLDEST_OPSET = 13
# Every writer puts field 1, the IR version, first. This is its tag.
FIRST_BYTE = b"\x08"
# An .ort file is a FlatBuffer with this identifier.
ORT_MARK = b"ORTM"
ORT_MARK_PLACE = slice(4, 8)
PULL_IT = "Run `git lfs pull`."
AGAIN = "Export, copy or download it again."


def read_model(path: Path, needs_weights: bool = True) -> ir.Model:
    """Read and check a model. Its external data stays on disk.

    Args:
        path: The .onnx file.
        needs_weights: Whether its external data must be there, and whole.

    Raises:
        RequestError: The file or its data is missing, damaged or out of place.
    """
    will_read([path])
    require_file(path)
    try:
        with collector_paused():
            model, skeleton = _load(path, needs_weights)
            _require_usable(model)
        if skeleton:
            skeleton.attach_data(model)
        external = list(external_tensors(model))
        will_read(data_files(external))
        for tensor in external:
            _require_data(tensor, path, needs_weights)
        if not needs_weights and is_linked(external):
            follow_links(model)
    except RequestError as error:
        raise error.within(path) from error
    return model


def require_file(path: Path) -> None:
    require_utf8(path)
    if not os.path.isfile(path):
        cause = "That is a folder." if os.path.isdir(path) else "There is no such file."
        raise RequestError(cause, "Name an .onnx file.").within(path)


def _require_usable(model: ir.Model) -> None:
    """Bring a decoded model into its usual form. Raise RequestError if it is damaged or of no use."""
    if not model.opset_imports or not model.graph.outputs:
        raise RequestError("The file is truncated: it has no graph or no opset.", AGAIN)

    # The standard domain has two names, and a graph may use none of its operators.
    standard_opset = model.opset_imports.pop("ai.onnx", OLDEST_OPSET)
    model.opset_imports.setdefault("", standard_opset)
    forget_stale_declarations(model)

    try:
        require_sound(model)
    except DamagedError as error:
        raise RequestError(f"The file is damaged. {error}", AGAIN) from error
    for value in (*model.graph.inputs, *model.graph.outputs):
        if not isinstance(value.type, ir.TensorType | None) or value.dtype == ir.DataType.STRING:
            raise RequestError(
                f"{value.name} is not a tensor of numbers.",
                "Export the model without the tokenizer or other steps on strings, sequences or maps.",
            )


def _load(path: Path, needs_weights: bool) -> tuple[ir.Model, Skeleton | None]:
    """Decode a file or its skeleton, or raise a RequestError that says what it is instead of ONNX."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RequestError("The file is past ONNX's limit of 2 GB.", "Name the .onnx file, not its data.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if is_lfs_pointer(path):
            raise RequestError("The file is a Git LFS pointer, not the model.", PULL_IT)
        if start[ORT_MARK_PLACE] == ORT_MARK:
            raise RequestError(
                "The file is in onnxruntime's .ort format, not ONNX.",
                "Name the .onnx file that it was converted from.",
            )
        if not start.startswith(FIRST_BYTE):
            raise RequestError(f"The file is {'not ONNX' if start else 'empty'}.", "Name an .onnx file.")
        skeleton = None if needs_weights else read_skeleton(path)
        model = skeleton.parse() if skeleton else ir.load(path, "protobuf")
        return model, skeleton
    except OSError as error:
        raise RequestError(f"Cannot read the file: {error.strerror}.", "Check its permissions.") from error
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        cause = summary(error.__cause__ or error)
        raise RequestError(f"The file is truncated or damaged. {cause}", AGAIN) from error


def forget_stale_declarations(model: ir.Model) -> None:
    """Give each initializer the type and shape of its tensor.

    Runtimes, too, ignore a value_info that an edit has left behind.
    """
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and not value.is_graph_input():
                value.dtype = tensor.dtype
                value.shape = ir.Shape(tensor.shape.numpy())


def _lies_with(model: Path, location: str) -> bool:
    """Tell whether the data is in the model's folder, or is a link to a blob of the Hugging Face cache."""
    if "\0" in location or os.path.isabs(location) or ".." in Path(location).parts:
        return False
    data = Path(os.path.realpath(model.parent / location))
    folders = [model.parent.resolve(), *blob_folders(model)]
    return any(map(data.is_relative_to, folders)) or data.parent == model.resolve().parent


def open_file(path: Path, scratch: Path) -> OnnxFile:
    """Open a file that is to be run. One whose data is a link is copied, since runtimes refuse links."""
    model = read_model(path)
    external = list(external_tensors(model))
    if is_linked(external):
        copy = scratch / "unlinked" / path.name
        for location in {path.name, *(str(tensor.location) for tensor in external)}:
            (copy.parent / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path.parent / location, copy.parent / location)
        path = copy
        model = read_model(copy)
    return with_weights_on_disk(model, scratch).stored_at(path)


def open_without_weights(path: Path) -> OnnxFile:
    """Open a file whose graph is only to be read. Its external data may be absent."""
    model = read_model(path, needs_weights=False)
    sort_nodes(model)
    return OnnxFile(model, content=path)


def _require_data(tensor: ir.ExternalTensor, model: Path, needed: bool) -> None:
    name = brief(str(tensor.location))
    if not _lies_with(model, str(tensor.location)):
        raise RequestError(
            f"Its external data {name} lies outside its folder.", "Put the data file itself beside the model."
        )
    if not needed:
        return
    if not os.path.isfile(tensor.path):
        remedy = "Put that file beside the model. `check --rope-only` does without it."
        raise RequestError(f"Its external data {name} is missing.", remedy)
    if is_absent(tensor):
        remedy = PULL_IT if is_lfs_pointer(Path(tensor.path)) else AGAIN
        raise RequestError(f"Its external data {name} is {absence_of(tensor)}.", remedy)


def with_weights_on_disk(model: ir.Model, scratch: Path) -> OnnxFile:
    """Move a model's embedded weights to `scratch`. Their memory is free once the caller drops `model`."""
    was_unsorted = sort_nodes(model)
    if external := next(external_tensors(model), None):
        file = OnnxFile(model, Path(external.base_dir).resolve())
    else:
        ir.save(model, scratch / "model", "protobuf", "weights", SMALLEST_WEIGHT_BYTES)
        file = OnnxFile(ir.load(scratch / "model", "protobuf"), scratch)
    file.was_unsorted = was_unsorted
    return file


def sort_nodes(model: ir.Model) -> bool:
    """Put the nodes in order, and tell whether they were out of order. Raise RequestError for a cycle."""
    unsorted = any(map(_is_unsorted, model.graphs())) or any(map(_is_unsorted, model.functions.values()))
    try:
        if unsorted:
            TopologicalSortPass()(model)
    except ValueError as error:
        raise RequestError("The graph has a cycle.", AGAIN) from error
    return unsorted


def _is_unsorted(graph: ir.Graph | ir.Function) -> bool:
    """Tell whether a node comes before one whose output it reads, as some converters leave it."""
    order: dict[ir.Node | None, int] = {node: index for index, node in enumerate(graph)}
    return any(order.get(value.producer(), -1) >= order[node] for node in graph for value in read_by(node))
