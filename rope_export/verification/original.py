"""The file before and after its repair, over the same inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import FP32, Arrays
from rope_export.core.errors import RunError
from rope_export.core.float64 import ANGLE_NOISE
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.feeding import Feeder, Probe, irregular_probes
from rope_export.onnx_files.reading import OpenModel, copy_of
from rope_export.rewrite.opset import raise_opset
from rope_export.runtimes.ort import FrugalSession
from rope_export.runtimes.session import Session
from rope_export.verification.running import FileRunner
from rope_export.verification.whole_model import Expected

BEFORE = "the original file"
PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "RotaryEmbedding")
# The error of a sum of about a thousand terms in fp32, in roundings.
SUM_ROUNDINGS = 16
CAST_LIKE_OPSET = 15
FAR_POSITIONS = (1000, 8000, 130_000)
# For each probe: the expected outputs, or why there are none.
Baseline = dict[Probe, dict[str, Expected] | str]


def probes_for(feeder: Feeder) -> list[Probe]:
    sizes = feeder.sizes()
    middle = sizes[min(1, len(sizes) - 1)]
    starts = FAR_POSITIONS[: 2 if feeder.two_dimensional else None] if feeder.takes_positions else ()
    more = irregular_probes(middle, bool(feeder.masks), feeder.takes_positions)
    return [*map(Probe, sizes), *filter(feeder.reaches, [*more, *(Probe(middle, start) for start in starts)])]


def frugal_session(source: OpenModel) -> Session:
    return FrugalSession(ir.to_proto(source.model).SerializeToString(), source.folder)


def wave_count(model: ir.Model) -> int:
    return sum(node.op_type in TRIGONOMETRY for node in model.graph)


def baseline(
    original: OpenModel, feeder: Feeder, probes: Sequence[Probe], unit: float, same_angles: bool
) -> Baseline:
    """One session at a time, to bound the memory. Angles that both files compute alike get no allowance."""
    clean = _outputs(frugal_session(original), feeder, probes)
    noisy = frugal_session(OpenModel(_with_noise(original.model, unit, same_angles), original.folder))
    result: Baseline = {}
    for probe, outputs in clean.items():
        spread = outputs if isinstance(outputs, str) else _outputs(noisy, feeder, [probe])[probe]
        if isinstance(outputs, str) or isinstance(spread, str):
            result[probe] = str(spread)
        else:
            result[probe] = {
                name: Expected.of(values, spread[name], probe.mask) for name, values in outputs.items()
            }
    return result


def compare(runner: FileRunner, feeder: Feeder, before: Baseline, unit: float) -> None:
    for probe, expected in before.items():
        if isinstance(expected, str):
            # The result must still run wherever `check` would run it.
            if probe != Probe(probe.size) or runner.run(probe, feeder.feeds(probe)) is not None:
                runner.ledger.not_run(probe, f"the original file does not run there. {expected[:200]}")
        elif (actual := runner.run(probe, feeder.feeds(probe))) is not None:
            margins = {name: each.margin(BEFORE, name, actual[name], unit) for name, each in expected.items()}
            runner.ledger.compared(probe, margins, "Nothing was written. Export with `rope-export backbone`.")


def _outputs(session: Session, feeder: Feeder, probes: Sequence[Probe]) -> dict[Probe, Arrays | str]:
    results: dict[Probe, Arrays | str] = {}
    for probe in probes:
        feeds = feeder.feeds(probe)
        try:
            try:
                results[probe] = session.run(feeds)
            except RunError:
                if probe.size.batch == 1:
                    raise
                results[probe] = _one_sample_at_a_time(session, feeder, feeds, probe.size.batch)
        except RunError as error:
            results[probe] = str(error)
    return results


def _one_sample_at_a_time(session: Session, feeder: Feeder, feeds: Arrays, batch: int) -> Arrays:
    axes = {
        str(value.name): roles.index("batch") for value, roles in feeder.roles.items() if "batch" in roles
    }
    samples = [
        session.run(feeds | {name: feeds[name].take([row], axis) for name, axis in axes.items()})
        for row in range(batch)
    ]
    return {name: np.concatenate([np.atleast_1d(sample[name]) for sample in samples]) for name in samples[0]}


def _with_noise(original: ir.Model, unit: float, same_angles: bool) -> ir.Model:
    """Each product gets the error of its rounding, and each angle that of fp32."""
    model = copy_of(original)
    if model.opset_imports[""] < CAST_LIKE_OPSET:
        raise_opset(model, CAST_LIKE_OPSET)
    content = Flow(model).content
    products = {node.outputs[0] for node in model.graph if node.op_type in PRODUCTS} & content
    noisy: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        for index, value in enumerate(node.inputs):
            if value is not None and (
                value in products or (node.op_type in TRIGONOMETRY and not same_angles)
            ):
                scale = unit + SUM_ROUNDINGS * FP32.roundoff if value in products else ANGLE_NOISE
                noisy[value] = noisy.get(value) or _jittered(Editor(node), value, scale)
                node.replace_input_with(index, noisy[value])
    return model


def _jittered(editor: Editor, value: ir.Value, scale: float) -> ir.Value:
    """A fast sine of the value stands in for RandomNormalLike, which onnxruntime lacks from opset 22."""
    wide = editor.op("Cast", value, to=ir.DataType.FLOAT)
    noise = editor.op("Sin", editor.op("Mul", wide, np.array(12345.678, np.float32)))
    error = editor.op("Mul", editor.op("Mul", noise, np.array(scale * np.sqrt(2), np.float32)), wide)
    return editor.op("CastLike", editor.op("Add", wide, error), value)
