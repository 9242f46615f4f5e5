"""A file on the CPU as a reference: for its repair, or for itself on a device."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import FP16, FP32, Arrays
from rope_export.core.errors import ModelLimitError, RunError
from rope_export.core.float64 import ANGLE_NOISE
from rope_export.core.margins import Margin
from rope_export.core.scenarios import Scenario, Step
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow, sin_cos_count
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.interface.cache import Cache
from rope_export.onnx_files.interface.signature import Role
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.precision import output_precisions
from rope_export.rewrite.opset import raise_opset
from rope_export.runtimes.ort import CpuSession, open_session
from rope_export.runtimes.providers import Provider
from rope_export.runtimes.session import Session
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verification.outputs.budget import DRAWS, Expected
from rope_export.verification.remedies import DEVICE
from rope_export.verification.running.reference import Reference, WrongOutputError

ORIGINAL = "the original file"
ON_THE_CPU = "the file on the CPU"
# In either domain.
PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "RotaryEmbedding", "GroupQueryAttention", "MatMulNBits")
# A last bit decides which way these go, so their input is moved by this much of itself.
STEPS = {"DynamicQuantizeLinear": 2**-8, "QuantizeLinear": 2**-8, "DynamicQuantizeMatMul": 2**-8}
ROUTERS = ("TopK", "MoE", "QMoE")
# The error of a sum of about a thousand terms in fp32, in roundings.
SUM_ROUNDINGS = 16
CAST_LIKE_OPSET = 15
DRAW = "rope_export.draw"
NOT_PROVEN = (
    "Nothing was written. Export the model with `rope-export backbone`, and report this with the file."
)
FIXED_PAST = (
    "Nothing was written. The file takes its positions from the length of its past, which no longer says "
    "how many tokens came before. Export it with a position_ids input."
)


class OriginalFile(Reference):
    """It decodes in its own way, so a file whose past was fixed is held to one whose past grows."""

    name = ORIGINAL
    by_channel = True

    @classmethod
    def for_run(
        cls,
        original: OnnxFile,
        run: OnnxFile,
        provider: Provider,
        model_sets_limits: bool = False,
        table_step: float = 0.0,
    ) -> Self:
        """For a run of that same file, or of its repair, whose tables may be quantized in these steps."""
        least = max(FP16.roundoff if provider.fp16_only else 0.0, table_step)
        precisions = output_precisions(original.model, original.signature)
        units = {
            name: max(least, precision.arithmetic, precision.tables) for name, precision in precisions.items()
        }
        same_angles = provider.name == "cpu" and sin_cos_count(original.model) == sin_cos_count(run.model)
        reference = cls(original, units, same_angles, model_sets_limits)
        reference.name = ON_THE_CPU if run is original else ORIGINAL
        reference.by_channel = not table_step
        return reference

    def __init__(
        self,
        file: OnnxFile,
        units: Mapping[str, float],
        same_angles: bool,
        model_sets_limits: bool,
    ) -> None:
        """Angles that both files compute alike get no allowance. Where a model is compared too, that says
        at which sizes the file must run.
        """
        self._model_sets_limits = model_sets_limits
        self._file = file
        self._feeder = file.feeder
        self._units = units
        self._same_angles = same_angles
        self._expected: dict[Scenario, list[Arrays] | str] = {}

    def prepare(self, scenarios: Sequence[Scenario], fixes_past: bool) -> None:
        """Ahead of the repaired file, to bound the memory, and with the session options that it will get."""
        session = open_session(self._file, CpuSession)
        self._fixes_past = fixes_past
        for scenario in scenarios:
            try:
                self._expected[scenario] = list(self._play(session, scenario, {}))
            except RunError as error:
                self._expected[scenario] = str(error)

    def _play(self, session: Session, scenario: Scenario, more: Arrays) -> Iterator[Arrays]:
        signature = self._feeder.signature
        cache = Cache(self._feeder.signature)
        for step in scenario.steps:
            if step.skipped:
                cache.tensors.clear()
                yield {}
                continue
            feeds = self._feeder.feeds(step, cache) | more
            try:
                outputs = session.run(feeds)
            except RunError:
                if step.size.batch == 1:
                    raise
                outputs = self._one_sample_at_a_time(session, feeds, step.size.batch)
            cache.update(step, outputs)
            # A present that is read back is judged by the steps that read it, where it holds padding.
            is_its_own = self._fixes_past or step.mask is not None
            read = {
                entry.present for entry in signature.cache if entry.past and is_its_own
            } | signature.unspecified_presents
            yield {name: array for name, array in outputs.items() if name not in read}

    def _one_sample_at_a_time(self, session: Session, feeds: Arrays, batch: int) -> Arrays:
        inputs = self._feeder.signature.inputs
        axes = {info.name: info.axes.index("batch") for info in inputs if "batch" in info.axes}
        samples = [
            session.run(feeds | {name: feeds[name].take([row], axis) for name, axis in axes.items()})
            for row in range(batch)
        ]
        return {
            name: np.concatenate([np.atleast_1d(sample[name]) for sample in samples]) for name in samples[0]
        }

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        self._scenario = scenario
        self._draws = dict[int, list[Arrays]]()
        # The result must still run wherever `check` would run it.
        if isinstance(self._expected[scenario], str) and not scenario.plain:
            raise self._limit()
        return scenario.steps

    def _limit(self) -> ModelLimitError:
        return ModelLimitError(
            f"the original file does not run there. {self._expected[self._scenario][:200]}"
        )

    def confirm_runs(self, step: Step, feeds: Arrays) -> None:
        if isinstance(self._expected[self._scenario], str) and self._model_sets_limits:
            raise self._limit()

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        expected = self._expected[self._scenario]
        index = self._scenario.steps.index(step)
        if isinstance(expected, str):
            raise self._limit()
        margins = []
        for name, values in expected[index].items():
            if values.shape != outputs[name].shape:
                shapes = f"{list(outputs[name].shape)}, and was {list(values.shape)}"
                message = f"At {self._scenario.label}, {name} is {shapes}."
                raise WrongOutputError(finding(codes.MISMATCH, message, remedy=NOT_PROVEN))
            counted = None if step.mask is None else step.mask[:, step.past :]
            noise = (self._noise(draw, index, name) for draw in range(1, DRAWS + 1))
            # The same bits need no estimate of the noise.
            changes = [np.zeros(())] if np.array_equal(values, outputs[name]) else noise
            margins.append(
                Expected(self.name, name, values, self._units[name], counted, self.by_channel).margin(
                    outputs[name], changes
                )
            )
        return margins

    def _noise(self, draw: int, index: int, name: str) -> np.ndarray:
        """Draw 0 is no noise. The session's options, which move a quantized file's outputs, cancel out."""
        for each in {0, draw} - self._draws.keys():
            self._draws[each] = list(
                self._play(self._noisy, self._scenario, {DRAW: np.array(each, np.float32)})
            )
        noisy, clean = (self._draws[each][index][name].astype(np.float32) for each in (draw, 0))
        return noisy - clean if noisy.shape == clean.shape else np.zeros((), np.float32)

    @cached_property
    def _noisy(self) -> Session:
        """Each product gets the error of its rounding, and each angle that of fp32."""
        model = self._file.model.clone()
        unit = max(self._units.values()) + SUM_ROUNDINGS * FP32.roundoff
        if model.opset_imports[""] < CAST_LIKE_OPSET:
            raise_opset(model, CAST_LIKE_OPSET)
        content = Flow(model, self._feeder.signature).content
        draw = ir.val(DRAW, ir.DataType.FLOAT, [])
        model.graph.inputs.append(draw)
        products = {node.outputs[0] for node in model.graph if node.op_type in PRODUCTS} & content
        noisy: dict[tuple[ir.Value, float], ir.Value] = {}
        for node in list(model.graph):
            for index, value in enumerate(node.inputs):
                scale = unit if value in products else 0.0
                if operator(node) in TRIGONOMETRY and not self._same_angles:
                    scale = ANGLE_NOISE
                elif value in content and index == ("MoE" in node.op_type):
                    scale = STEPS.get(
                        node.op_type, SUM_ROUNDINGS * unit if node.op_type in ROUTERS else scale
                    )
                if value is not None and scale:
                    if (value, scale) not in noisy:
                        noisy[value, scale] = _jittered(Editor(node), value, scale, draw)
                    node.replace_input_with(index, noisy[value, scale])
        return open_session(self._file.with_model(model))

    def mismatch(self, scenario: Scenario, step: Step, margin: Margin) -> Finding:
        signature = self._feeder.signature
        stuck = self._fixes_past and not (
            signature.having(Role.POSITIONS, Role.COS) or signature.attends_by_length
        )
        message = f"The smallest size that fails is {scenario.label}: {margin}."
        if self.name == ON_THE_CPU:
            return finding(codes.MISMATCH, message, remedy=DEVICE)
        return finding(codes.MISMATCH, message, remedy=FIXED_PAST if stuck else NOT_PROVEN)


class WhereOriginalRuns(Reference):
    """Compares no numbers. The repaired file must run at any size at which the original does."""

    def __init__(self, original: OnnxFile) -> None:
        self._original = original

    def confirm_runs(self, step: Step, feeds: Arrays) -> None:
        try:
            open_session(self._original).run(feeds)
        except RunError as error:
            raise ModelLimitError("the original file does not run there either") from error


def _jittered(editor: Editor, value: ir.Value, scale: float, draw: ir.Value) -> ir.Value:
    """A fast sine of the value stands in for RandomNormalLike, which onnxruntime lacks from opset 22."""
    wide = editor.op("Cast", value, to=ir.DataType.FLOAT)
    noise = editor.op("Sin", editor.op("Mul", wide, editor.op("Mul", draw, np.array(12345.678, np.float32))))
    error = editor.op("Mul", editor.op("Mul", noise, np.array(scale * np.sqrt(2), np.float32)), wide)
    return editor.op("CastLike", editor.op("Add", wide, error), value)
