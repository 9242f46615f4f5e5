"""Makes the exporter's output fit to ship: reproducible, anonymous, and in the target's dialect."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes import common

from rope_export.core.dtypes import Dims
from rope_export.core.targets import Target
from rope_export.graphs.opsets import lower_opset
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.nodes import operator, scalar_of


def anonymise(model: ir.Model) -> None:
    """Drop the exporter's annotations, which hold stack traces with this machine's paths."""
    model.producer_name = "rope-export"
    model.producer_version = None
    common.ClearMetadataAndDocStringPass()(model)
    # That pass leaves those of values.
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)):
            value.metadata_props.clear()
            value.doc_string = None


def renumber(graph: ir.Graph) -> None:
    """The exporter's names count symbols, which depend on what the process traced before."""
    for index, value in enumerate(list(graph.initializers.values())):
        if not value.is_graph_output():
            value.name = f"constant_{index}"
    for index, node in enumerate(graph):
        node.name = f"{node.op_type}_{index}"
        for position, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"{node.name}_{position}"


def name_axes(graph: ir.Graph, dims: Mapping[str, Dims]) -> None:
    """Give dynamic axes their public names. An axis that became static stays so, for the rules to find."""
    for value in (*graph.inputs, *graph.outputs):
        if value.name in dims and value.shape is not None:
            pairs = zip(value.shape, dims[str(value.name)], strict=True)
            value.shape = ir.Shape([traced if isinstance(traced, int) else named for traced, named in pairs])
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output() and value.shape is not None and not value.shape.is_static():
                value.shape = None


def drop_allowzero(model: ir.Model) -> int:
    """It only matters for empty tensors, and SNPE refuses it. Returns how many nodes had it."""
    reshapes = [node for node in model.graph.all_nodes() if operator(node) == "Reshape"]
    return sum(node.attributes.pop("allowzero", None) is not None for node in reshapes)


def drop_scalar_round_trips(model: ir.Model) -> None:
    """`.item()` is exported as Gather(Reshape(x, [-1]), 0), even where x is a scalar already."""
    for node in model.graph:
        vector = node.inputs[0].producer() if operator(node) == "Gather" and node.inputs[0] else None
        source = vector.inputs[0] if vector and operator(vector) == "Reshape" else None
        index = ir.convenience.get_const_tensor(node.inputs[1]) if source and node.inputs[1] else None
        first = index is not None and not index.numpy().any() and not node.outputs[0].is_graph_output()
        if source and first and source.shape == node.outputs[0].shape == ir.Shape([]):
            node.outputs[0].replace_all_uses_with(source)
    common.RemoveUnusedNodesPass()(model)


def size_by_ranges(graph: ir.Graph) -> None:
    """A grid's sides are read back from the shapes of their Ranges: tract takes no shape from a tensor's
    values.
    """
    for node in [each for each in graph if operator(each) == "Range"]:
        start, count, step = node.inputs
        lookup = count.producer() if count else None
        if (
            count
            and lookup
            and operator(lookup) == "Gather"
            and lookup.inputs[0] in graph.inputs
            and (scalar_of(start), scalar_of(step)) == (0, 1)
        ):
            uses = [usage for usage in count.uses() if usage.node is not node]
            editor = Editor(node, after=True)
            length = editor.op("Squeeze", editor.op("Shape", node.outputs[0]))
            for reader, at in uses:
                reader.replace_input_with(at, length)
    graph.sort()


def finish(
    model: ir.Model, target: Target, dims: Mapping[str, Dims], metadata: Mapping[str, str]
) -> ir.Model:
    anonymise(model)
    drop_allowzero(model)
    drop_scalar_round_trips(model)
    size_by_ranges(model.graph)
    name_axes(model.graph, dims)
    lower_opset(model, target.opset)
    common.RemoveUnusedOpsetsPass()(model)
    model.ir_version = target.ir_version
    model.metadata_props.update(metadata)
    return model
