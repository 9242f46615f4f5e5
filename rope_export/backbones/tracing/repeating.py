"""Traces one layer of each kind, and copies its nodes for the others.

In the trace, the first layer of a kind stands between an Enter node and an Exit node, which pass on all its
tensors, its weights too. Each of its equals is one Repeat node. These three are gone from the final graph.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from rope_export.backbones.spellings.mending import is_models_code
from rope_export.backbones.tracing.equal_layers import (
    EqualLayer,
    cache_layers,
    cached_tensors,
    set_cached_tensors,
    weights_of,
)
from rope_export.graphs.quiet import quiet_exporter
from rope_export.onnx_files.dataflow import upstream
from rope_export.onnx_files.editing import Editor, substitute
from rope_export.onnx_files.nodes import read_by, subgraphs

DOMAIN = "rope_export"
ENTER = "Enter"
EXIT = "Exit"
REPEAT = "Repeat"
# With these, two layers may agree at the traced size and differ at another, since they hold other numbers.
SIZE_OPERATIONS = (
    "__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__", "__floordiv__", "__rfloordiv__", "__mod__",
    "__rmod__", "__truediv__", "__rtruediv__",
)  # fmt: skip


@dataclass(frozen=True)
class _Template:
    """What the traced layer of a kind returned: its result taken apart, and then its keys and values."""

    leaves: list[Any]
    structure: TreeSpec
    tensors: list[Tensor]


@contextmanager
def tracing_once(model: nn.Module, layers: Mapping[str, EqualLayer]) -> Iterator[None]:
    """Make a trace in this block hold only the first of each kind of layer. `expand` gives it the others."""
    # A kind has None if its first layer turned out not to stand for the others.
    templates: dict[int, _Template | None] = {}

    def forward(layer: nn.Module, original: Any, equal: EqualLayer, /, *args: Any, **kwargs: Any) -> Any:
        call = _LayerCall(layer, equal, args, kwargs)
        if equal.kind not in templates:
            result, templates[equal.kind] = call.trace(original)
            return result
        template = templates[equal.kind]
        return original(*args, **kwargs) if template is None else call.repeat(template)

    # The exporter may run the model more than once.
    hook = model.register_forward_pre_hook(lambda *_: templates.clear())
    with hook, ExitStack() as stack:
        for path, equal in layers.items():
            layer = model.get_submodule(path)
            stack.enter_context(
                mock.patch.object(layer, "forward", partial(forward, layer, layer.forward, equal))
            )
        yield


class _LayerCall:
    def __init__(self, layer: nn.Module, equal: EqualLayer, args: Any, kwargs: Any) -> None:
        self._layer = layer
        self._kind = equal.kind
        self._arguments = args, kwargs
        self._cache = None if equal.cache_index is None else cache_layers((args, kwargs))[equal.cache_index]
        leaves, _ = tree_flatten(self._arguments)
        self._inputs = [*_tensors_among(leaves), *weights_of(layer), *self._cached()]

    def trace(self, forward: Callable[..., Any]) -> tuple[Any, _Template | None]:
        """Run the layer between its two marks. Return its result, and a template if it can be copied."""
        entered = self._mark(ENTER, self._inputs, self._inputs)
        by_identity = {id(tensor): marked for tensor, marked in zip(self._inputs, entered, strict=True)}

        def marked(tensor: Tensor) -> Tensor:
            return by_identity[id(tensor)]

        args, kwargs = tree_map_only(Tensor, marked, self._arguments)
        set_cached_tensors(self._cache, [marked(tensor) for tensor in self._cached()])
        with ExitStack() as stack:
            for module in self._layer.modules():
                for weights in (module._parameters, module._buffers):
                    stack.enter_context(
                        mock.patch.dict(weights, tree_map_only(Tensor, marked, dict(weights)))
                    )
            size_operations = stack.enter_context(_noting_size_operations())
            result = forward(*args, **kwargs)

        leaves, structure = tree_flatten(result)
        template = _Template(leaves, structure, [*_tensors_among(leaves), *self._cached()])
        result = self._returned(template, self._mark(EXIT, template.tensors, template.tensors))
        return result, None if size_operations else template

    def repeat(self, template: _Template) -> Any:
        return self._returned(template, self._mark(REPEAT, self._inputs, template.tensors))

    def _mark(self, name: str, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
        return torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{name}",
            inputs,
            {"kind": self._kind},
            dtypes=[tensor.dtype for tensor in like],
            shapes=[tensor.shape for tensor in like],
            version=1,
        )

    def _returned(self, template: _Template, tensors: Sequence[Tensor]) -> Any:
        """Return a result like the template's with these tensors. The last of them go into the cache."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in template.leaves]
        set_cached_tensors(self._cache, list(remaining))
        return tree_unflatten(leaves, template.structure)

    def _cached(self) -> list[Tensor]:
        return [] if self._cache is None else cached_tensors(self._cache)


def _tensors_among(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@contextmanager
def _noting_size_operations() -> Iterator[list[str]]:
    """Yield a list of the operations in which the model's code sets a size against a limit."""
    noted: list[str] = []

    def noting(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def operation(size: Any, other: Any) -> Any:
            if is_models_code(sys._getframe(1)) and _holds_a_limit(size, other):
                noted.append(name)
            return original(size, other)

        return operation

    with ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for name in set(SIZE_OPERATIONS) & vars(kind).keys():
                stack.enter_context(mock.patch.object(kind, name, noting(name, getattr(kind, name))))
        yield noted


def _holds_a_limit(size: Any, other: Any) -> bool:
    """Tell whether an operation on a size may change at some length, as `tokens - 5000 > 0` does.

    A product of sizes is above 0 at every length, and above 1 at all but the least, which is always verified.
    """
    if isinstance(other, int | float):
        return other not in (0, 1) or _has_numbers(size, apart_from_factor=True)
    return _has_numbers(size) or _has_numbers(other)


def _has_numbers(size: Any, apart_from_factor: bool = False) -> bool:
    """Tell whether a size's formula holds a number above 1."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return True
    formula = size.node.expr
    if apart_from_factor and formula.is_Mul:
        return not all(factor.is_Atom for factor in formula.args)
    return any(atom.is_Number and abs(atom) > 1 for atom in formula.atoms())


def expand(model: ir.Model) -> None:
    """Replace each Repeat node by a copy of its kind's nodes, and take the marks out."""
    graph = model.graph
    marks = [node for node in graph if node.domain == DOMAIN]
    if not marks:
        return
    by_kind = {(node.op_type, node.attributes.get_int("kind")): node for node in marks}
    for number, node in enumerate(marks):
        if node.op_type == REPEAT:
            kind = node.attributes.get_int("kind")
            _copy_layer(by_kind[ENTER, kind], by_kind[EXIT, kind], node, f"_{number}")
    for node in marks:
        if node.op_type != REPEAT:
            _bypass(node, list(filter(None, node.inputs)))
    graph.remove(marks, safe=True)
    del model.opset_imports[DOMAIN]

    # The marks hid from the exporter what the weights alone decide, and what the layers have in common.
    common.IdentityEliminationPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    with quiet_exporter():
        fold_constants(model)
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.NameFixPass()(model)


def _copy_layer(enter: ir.Node, exit_: ir.Node, repeat: ir.Node, suffix: str) -> None:
    copies = dict(zip(enter.outputs, repeat.inputs, strict=False))
    editor = Editor(repeat)
    for node in upstream(filter(None, exit_.inputs), stop=set(enter.outputs), inputs_of=read_by):
        # What the layer's own tensors do not decide, such as the number of tokens, serves every copy.
        if copies.keys().isdisjoint(read_by(node)):
            continue
        if subgraphs(node):
            raise NotImplementedError(f"A layer with a {node.op_type} node cannot be copied.")
        inputs = [value and copies.get(value, value) for value in node.inputs]
        name = f"{node.name}{suffix}"
        copy = ir.node(
            node.op_type,
            inputs,
            node.attributes,
            domain=node.domain,
            num_outputs=len(node.outputs),
            name=name,
        )
        for value, output in zip(node.outputs, copy.outputs, strict=True):
            output.name = value.name and f"{value.name}{suffix}"
            output.type = value.type
            output.shape = value.shape
            copies[value] = output
        editor.insert(copy)
    _bypass(repeat, [copies.get(value) or value for value in filter(None, exit_.inputs)])


def _bypass(mark: ir.Node, values: Sequence[ir.Value]) -> None:
    """Give the readers of a mark's outputs these values instead."""
    editor = Editor(mark)
    for output, value in zip(mark.outputs, values, strict=False):
        if output.is_graph_output():
            substitute(output, editor.op("Identity", value))
        else:
            output.replace_all_uses_with(value)
