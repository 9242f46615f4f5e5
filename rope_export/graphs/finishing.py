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
    """Drop the exporter's annotations, which hold stack traces with the user's paths."""
    model.producer_name = "rope-export"
    model.producer_version = None
    common.ClearMetadataAndDocStringPass()(model)
    # That pass leaves those of values.
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        for node in graph:
            values.extend(node.outputs)
        for value in values:
            value.metadata_props.clear()
            value.doc_string = None


def renumber(graph: ir.Graph) -> None:
    """Name the nodes and the inner values by their order.

    The exporter's names count symbols, which depend on what the process traced before.
    """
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

    # The shapes of inner values would keep the exporter's own names for their axes.
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output() and value.shape is not None and not value.shape.is_static():
                value.shape = None


def drop_allowzero(model: ir.Model) -> int:
    """Remove `allowzero` from every Reshape, and return how many had it.

    It only matters for empty tensors, and SNPE refuses it.
    """
    count = 0
    for node in model.graph.all_nodes():
        if operator(node) == "Reshape" and "allowzero" in node.attributes:
            del node.attributes["allowzero"]
            count += 1
    return count


def drop_scalar_round_trips(model: ir.Model) -> None:
    """Replace Gather(Reshape(x, [-1]), 0) by x where that is a scalar. `.item()` is exported so even then."""
    for node in model.graph:
        scalar = _round_tripped_scalar(node)
        if scalar is not None:
            node.outputs[0].replace_all_uses_with(scalar)
    common.RemoveUnusedNodesPass()(model)


def _round_tripped_scalar(node: ir.Node) -> ir.Value | None:
    """Return x if the node is an inner Gather(Reshape(x, ...), 0) of a scalar x, and otherwise None."""
    if operator(node) != "Gather" or node.inputs[0] is None:
        return None
    reshape = node.inputs[0].producer()
    if reshape is None or operator(reshape) != "Reshape":
        return None
    source = reshape.inputs[0]
    if source is None or node.inputs[1] is None:
        return None

    index = ir.convenience.get_const_tensor(node.inputs[1])
    result = node.outputs[0]
    if index is None or index.numpy().any() or result.is_graph_output():
        return None
    return source if source.shape == result.shape == ir.Shape([]) else None


def size_by_ranges(graph: ir.Graph) -> None:
    """Make the readers of a grid's side take it from the shape of its Range, not from the `grid` input.

    tract takes no shape from a tensor's values.
    """
    ranges = [node for node in graph if operator(node) == "Range"]
    for node in ranges:
        start, count, step = node.inputs
        if count is None or not _is_element_of_an_input(count, graph):
            continue
        if (scalar_of(start), scalar_of(step)) != (0, 1):
            continue

        other_uses = [usage for usage in count.uses() if usage.node is not node]
        editor = Editor(node, after=True)
        length = editor.op("Squeeze", editor.op("Shape", node.outputs[0]))
        for reader, input_index in other_uses:
            reader.replace_input_with(input_index, length)
    graph.sort()


def _is_element_of_an_input(value: ir.Value, graph: ir.Graph) -> bool:
    producer = value.producer()
    return producer is not None and operator(producer) == "Gather" and producer.inputs[0] in graph.inputs


def finish(
    model: ir.Model, target: Target, dims: Mapping[str, Dims], metadata: Mapping[str, str]
) -> ir.Model:
    """Tidy a traced model in place, and return it.

    Args:
        model: What the exporter gave.
        target: Decides the opset and the IR version.
        dims: The public dimensions of each input and output.
        metadata: Entries to add to the model's metadata.
    """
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
