"""Whether each quantizer of activations lets its signal through.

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


def quantizer_ratios(
    twin: OnnxFile, roundings: Sequence[Rounding], feeder: Feeder, step: Step
) -> dict[str, float]:
    """Return each quantizer's signal-to-noise ratio in dB. Raises RunError if the twin does not run.

    The signal is what changes between two inputs, which leaves out masks and biases.
    """
    if not roundings:
        return {}
    model = twin.model.clone()
    values = {output.name: output for node in model.graph for output in node.outputs}
    found = [rounding for rounding in roundings if rounding.floats.name in values]
    samples = [_add_sample(values[rounding.floats.name], number) for number, rounding in enumerate(found)]
    session = open_session(twin.with_model(model))
    runs = [session.run(feeds) for feeds in _two_inputs(feeder, step)]
    return {
        rounding.name: _ratio(rounding, np.stack([run[name] for run in runs]).astype(np.float64))
        for rounding, name in zip(found, samples, strict=True)
    }


def _add_sample(value: ir.Value, number: int) -> str:
    """Make some of the value's elements an output. All of every such value would not fit in memory."""
    node = value.producer()
    assert node is not None and node.graph is not None
    editor = Editor(node, after=True)
    draws = np.random.default_rng(0).integers(2**40, size=SAMPLED_ELEMENTS)
    floats = editor.op("Cast", editor.op("Reshape", value, [-1]), to=ir.DataType.FLOAT)
    # The zero gives an empty value something to draw.
    elements = editor.op("Concat", floats, np.zeros(1, np.float32), axis=0)
    sample = editor.op("Gather", elements, editor.op("Mod", draws, editor.op("Size", elements)))
    sample.name = f"rope_export.sample{number}"
    sample.dtype = ir.DataType.FLOAT
    node.graph.outputs.append(sample)
    return sample.name


def _two_inputs(feeder: Feeder, step: Step) -> tuple[Arrays, Arrays]:
    """They have the same masks and positions, and other content."""
    first = feeder.feeds(step)
    later = feeder.given(replace(step, past=step.past + 1))
    content = (info.name for info in feeder.signature.having(*CONTENT))
    # A user's function may give the same content every time, which the roll still changes.
    others = {name: np.roll(later.get(name, first[name]), 1).astype(first[name].dtype) for name in content}
    return first, first | others


def _ratio(rounding: Rounding, pair: np.ndarray) -> float:
    counts = np.isfinite(pair).all(axis=0)
    uses = readers(rounding.floats, ("Identity", "Cast", "Reshape"))
    if any(operator(node) == "Softmax" for node, _ in uses):
        # A masked score may be clipped.
        counts &= pair.max(axis=0) >= min(rounding.quantization.ends)
    signal = np.diff(pair[:, counts], axis=0)
    noise = np.diff(rounding.quantization.rounded(pair[:, counts]), axis=0) - signal
    return decibels(np.square(signal).sum(), np.square(noise).sum()) if signal.any() else np.inf
