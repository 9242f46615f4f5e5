"""The tensors of a model whose bytes are in other files."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from rope_export.onnx_files.nodes import all_nodes, subgraphs
from rope_export.system.files import is_lfs_pointer

Replacement = Callable[[ir.ExternalTensor], ir.TensorProtocol]


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    """Return the external tensors among the initializers and attributes, at any depth."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    for node in all_nodes(model):
        if node.attributes:
            tensors += [attribute.value for attribute in node.attributes.values()]
            for body in subgraphs(node):
                tensors += [value.const_value for value in body.initializers.values()]
    return (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor))


def data_files(tensors: Iterable[ir.ExternalTensor]) -> set[Path]:
    return {Path(tensor.path) for tensor in tensors}


def is_absent(tensor: ir.TensorProtocol) -> bool:
    """Tell whether a tensor's data file is missing, or too short to hold it."""
    if not isinstance(tensor, ir.ExternalTensor):
        return False
    end = (tensor.offset or 0) + (tensor.length or tensor.nbytes)
    return not os.path.isfile(tensor.path) or os.path.getsize(tensor.path) < end


def absence_of(tensor: ir.ExternalTensor) -> str:
    """Say what is the matter with the data file of a tensor that is absent. This completes "It is ..."."""
    if not os.path.isfile(tensor.path):
        return "missing"
    if is_lfs_pointer(Path(tensor.path)):
        return "a Git LFS pointer"
    return f"truncated after {os.path.getsize(tensor.path):,} bytes"


def is_linked(tensors: Iterable[ir.ExternalTensor]) -> bool:
    """Tell whether a data file is a symbolic or hard link. onnx and onnx_ir refuse one, wherever it leads."""
    return any(
        path.is_symlink() or (path.exists() and path.stat().st_nlink > 1) for path in data_files(tensors)
    )


def follow_links(model: ir.Model) -> None:
    """Point each external tensor at the real path of its data file."""

    def followed(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        path = os.path.realpath(tensor.path)
        return ir.ExternalTensor(
            path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=str(tensor.name)
        )

    _replace_initializers(model.graph, followed)
    load_nested_tensors(model, followed)


def _in_memory(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]


def load_nested_tensors(model: ir.Model, load: Replacement = _in_memory) -> None:
    """Replace the external tensors of attributes and subgraphs with what `load` gives.

    Only the main graph's initializers stay as they are.
    """
    for node in all_nodes(model):
        for attribute in list(node.attributes.values()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, load(attribute.value))
        for body in subgraphs(node):
            _replace_initializers(body, load)


def _replace_initializers(graph: ir.Graph, replacement: Replacement) -> None:
    for value in graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = replacement(value.const_value)
