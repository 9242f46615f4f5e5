"""Measures whether each quantizer of activations lets its signal through.

One that does not can blind a layer to every position, while the outputs keep a fair signal-to-noise ratio.
That happens where a mask of -10,000 sets the range of the attention scores.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.scenarios import Step
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.signature import CONTENT
from rope_export.onnx_files.nodes import operator, readers
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.rewrite.quantized.float_twin import Rounding
from rope_export.runtimes.ort import open_session
from rope_export.verification.outputs.budget import decibels

SAMPLED_ELEMENTS = 4096
# Indices are drawn below this, and the graph wraps them to the value's size.
INDEX_BOUND = 2**40


def quantizer_ratios(
    twin: OnnxFile, roundings: Sequence[Rounding], feeder: Feeder, step: Step
) -> dict[str, float]:
    """Return each quantizer's signal-to-noise ratio in dB.

    The signal is what changes between two inputs, which leaves out masks and biases.

    Args:
        twin: The copy of the file that rounds nothing.
        roundings: The places at which the file itself quantizes an activation.
        feeder: Makes the twin's inputs.
        step: The step to run.

    Raises:
        RunError: The twin does not run.
    """
    if not roundings:
        return {}

    model = twin.model.clone()
    values = {output.name: output for node in model.graph for output in node.outputs}
    sampled = [rounding for rounding in roundings if rounding.floats.name in values]
    sample_names = [
        _add_sample(values[rounding.floats.name], number) for number, rounding in enumerate(sampled)
    ]

    session = open_session(twin.with_model(model))
    runs = [session.run(feeds) for feeds in _two_inputs(feeder, step)]

    ratios = {}
    for rounding, name in zip(sampled, sample_names, strict=True):
        samples = np.stack([run[name] for run in runs]).astype(np.float64)
        ratios[rounding.name] = _ratio(rounding, samples)
    return ratios


def _add_sample(value: ir.Value, number: int) -> str:
    """Make some of the value's elements an output, and return its name.

    All of every such value would not fit in memory.
    """
    node = value.producer()
    assert node is not None and node.graph is not None
    editor = Editor(node, after=True)
    draws = np.random.default_rng(0).integers(INDEX_BOUND, size=SAMPLED_ELEMENTS)
    floats = editor.op("Cast", editor.op("Reshape", value, [-1]), to=ir.DataType.FLOAT)
    # The zero gives an empty value something to draw.
    elements = editor.op("Concat", floats, np.zeros(1, np.float32), axis=0)
    indices = editor.op("Mod", draws, editor.op("Size", elements))
    sample = editor.op("Gather", elements, indices)

    sample.name = f"rope_export.sample{number}"
    sample.dtype = ir.DataType.FLOAT
    node.graph.outputs.append(sample)
    return sample.name


def _two_inputs(feeder: Feeder, step: Step) -> tuple[Arrays, Arrays]:
    """Return two sets of inputs that have the same masks and positions, and different content."""
    first = feeder.feeds(step)
    later = feeder.given(replace(step, past=step.past + 1))
    second = dict(first)
    for info in feeder.signature.having(*CONTENT):
        content = later.get(info.name, first[info.name])
        # A user's function may give the same content every time, which the roll still changes.
        second[info.name] = np.roll(content, 1).astype(first[info.name].dtype)
    return first, second


def _ratio(rounding: Rounding, samples: np.ndarray) -> float:
    """Return a quantizer's ratio in dB, from the samples of its input in both runs: `[2, elements]`."""
    is_counted = np.isfinite(samples).all(axis=0)
    uses = readers(rounding.floats, ("Identity", "Cast", "Reshape"))
    if any(operator(node) == "Softmax" for node, _ in uses):
        # A masked score may be clipped.
        is_counted &= samples.max(axis=0) >= min(rounding.quantization.ends)

    signal = np.diff(samples[:, is_counted], axis=0)
    noise = np.diff(rounding.quantization.rounded(samples[:, is_counted]), axis=0) - signal
    return decibels(np.square(signal).sum(), np.square(noise).sum()) if signal.any() else np.inf
