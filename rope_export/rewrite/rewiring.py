"""Gives nodes other values to read."""

from collections.abc import Iterable

import onnx_ir as ir

from rope_export.onnx_files.editing import Editor

# A node, and the index of the input at which it reads a value.
Use = tuple[ir.Node, int]


def editor_after(value: ir.Value) -> tuple[Editor, list[Use]]:
    """Return an editor for nodes that change a value, and the uses that must then get their result.

    The uses are listed now, so that the new nodes are not among them.
    """
    producer = value.producer()
    assert producer is not None
    return Editor(producer, after=True), list(value.uses())


def redirect(uses: Iterable[Use], value: ir.Value) -> None:
    """Make each of the uses read `value`."""
    for node, index in uses:
        node.replace_input_with(index, value)


def set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    """Give the node an input, which may lie past those that it has."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
