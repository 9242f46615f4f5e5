"""Downloads what the evidence needs of a file's external data: all of it, or only the RoPE's tables."""

from pathlib import Path

import onnx
import onnx_ir as ir

from rope_export.detect.rotations import fused
from rope_export.folders.model_folder import ModelFolder
from rope_export.onnx_files.dataflow import Flow, upstream, value_inputs
from rope_export.onnx_files.external_data import external_tensors, is_absent
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.reading import read_model
from rope_export.sources.hub import fetch, fetch_bytes


def fetch_data(folder: ModelFolder, path: Path) -> None:
    """Download the external data of an id's file into the cache."""
    model = read_model(path, needs_weights=False)
    for location in {str(tensor.location) for tensor in external_tensors(model) if is_absent(tensor)}:
        fetch(str(folder.id_of(path.parent)), location)


def fetch_tables(folder: ModelFolder, path: Path, file: OnnxFile) -> None:
    """Put into an id's file the external tensors that make its cos, sin and masks, and no weight."""
    for value in _read_with_positions(file):
        node = value.producer()
        tensor = ir.convenience.get_const_tensor(value)
        if not isinstance(tensor, ir.ExternalTensor) or not is_absent(tensor):
            continue
        content = fetch_bytes(
            folder.id_of(path.parent), str(tensor.location), tensor.offset or 0, tensor.nbytes
        )
        proto = onnx.TensorProto(
            name=tensor.name, data_type=int(tensor.dtype), dims=tensor.shape.numpy(), raw_data=content
        )
        if node:
            node.attributes["value"] = ir.AttrTensor("value", ir.serde.deserialize_tensor(proto))
        else:
            value.const_value = ir.serde.deserialize_tensor(proto)


def _read_with_positions(file: OnnxFile) -> set[ir.Value]:
    """Return all that goes into a fused operator's tables, or into what follows sizes or positions."""
    flow = Flow(file.model, file.signature)
    results = flow.dependent - flow.content
    for node in flow.order:
        if slots := fused.SLOTS.get(operator(node)):
            results.update(filter(None, (input_at(node, slots.cos), input_at(node, slots.sin))))
    nodes = upstream(results, stop=flow.content, inputs_of=value_inputs)
    return results.union(*map(value_inputs, nodes))
