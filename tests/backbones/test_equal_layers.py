"""Equal layers are traced once, and no layer stands for another that differs from it at any size."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch
from support import run
from torch import nn

from rope_export.backbones.tracing.equal_layers import equal_layers
from rope_export.backbones.tracing.repeating import REPEAT, expand, tracing_once
from rope_export.graphs.tracing import export_arguments, trace


class Layer(nn.Module):
    def __init__(self, index, step):
        super().__init__()
        self.index = index
        self.step = step
        self.linear = nn.Linear(4, 4)
        self.table = torch.randn(4)

    def forward(self, x, notes):
        return self.step(self, self.linear(x).tanh(), x, notes)


class Stack(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(index, step) for index in range(4))

    def forward(self, *inputs):
        [x] = inputs
        notes = {}
        for layer in self.layers:
            x = layer(x, notes)
        return x + inputs[0] + len(notes) + sum(getattr(layer, "kept", 0) for layer in self.layers)


def keeps(layer, y, x, notes):
    layer.kept = y * 2
    return y


def notes_down(layer, y, x, notes):
    notes[layer.index] = None
    return y


STEPS = {
    "plain": (lambda layer, y, x, notes: x + y, [[0, 1, 2, 3]]),
    "by parity": (lambda layer, y, x, notes: y * (1 + layer.index % 2), [[0, 2], [1, 3]]),
    "a spelt tensor": (lambda layer, y, x, notes: y * torch.tensor(float(layer.index > 0)), [[1, 2, 3]]),
    "a late branch": (
        lambda layer, y, x, notes: -y if layer.index == 2 and x.shape[1] > 99 else y,
        [[0, 1, 3]],
    ),
    "a far slice": (lambda layer, y, x, notes: y[:, : 1000 + layer.index // 2], [[0, 1], [2, 3]]),
    "a plain attribute": (lambda layer, y, x, notes: y * layer.table, []),
    "in place": (lambda layer, y, x, notes: x.add_(y), []),
    "keeps": (keeps, []),
    "notes": (notes_down, []),
}


def layers_of(step):
    return equal_layers(partial(Stack, step), [torch.randn(2, 5, 4)])


@pytest.mark.quick
@pytest.mark.parametrize("name", STEPS)
def test_which_layers_are_equal(name):
    step, expected = STEPS[name]
    groups = {}
    for path, layer in layers_of(step).items():
        groups.setdefault(layer.kind, []).append(int(path.removeprefix("layers.")))
    assert list(groups.values()) == expected


@pytest.mark.parametrize(
    ("step", "repeats"),
    [
        (STEPS["by parity"][0], 2),
        (lambda layer, y, x, notes: y + x.shape[1] // (20 + layer.index), 0),
        (lambda layer, y, x, notes: y + torch.sym_max(x.shape[1] - 20 - layer.index, 0), 0),
    ],
    ids=["two kinds", "a quotient that is 0 in the trace", "a difference that is below 0 there"],
)
def test_the_copies_have_their_own_weights_and_numbers(step, repeats):
    model = Stack(step).eval()
    arguments = export_arguments({"x": torch.randn(2, 5, 4)}, {"x": ("batch", "tokens", 4)}, ["y"], 18)
    with tracing_once(model, layers_of(step)):
        graph = trace(model, arguments)
    assert sum(node.op_type == REPEAT for node in graph.graph) == repeats
    expand(graph)
    x = torch.randn(3, 43, 4)
    [actual] = run(ir.to_proto(graph).SerializeToString(), x=x.numpy())
    np.testing.assert_allclose(actual, model(x).detach(), atol=1e-5)
