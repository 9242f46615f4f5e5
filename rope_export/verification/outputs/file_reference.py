"""A file that runs on the CPU as the reference: for its repaired copy, or for itself on a device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from rope_export.onnx_files.operator_groups import INT8_ARITHMETIC
from rope_export.onnx_files.precision import output_precisions
from rope_export.rewrite.opset import raise_opset
from rope_export.runtimes.ort import CpuSession, open_session
from rope_export.runtimes.providers import Provider
from rope_export.runtimes.session import Session
from rope_export.system.stages import progress
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verification.outputs.budget import DRAWS, Expected
from rope_export.verification.remedies import DEVICE
from rope_export.verification.running.reference import Reference, WrongOutputError

ORIGINAL = "the original file"
ON_THE_CPU = "the file on the CPU"
# These operators sum products, whether they are of the standard domain or of onnxruntime's.
PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "RotaryEmbedding", "GroupQueryAttention", "MatMulNBits")
# A last bit decides which way these go, so their input is moved by this much of itself.
QUANTIZER_NOISE = {"DynamicQuantizeLinear": 2**-8, "QuantizeLinear": 2**-8, "DynamicQuantizeMatMul": 2**-8}
ROUTERS = ("TopK", "MoE", "QMoE")
# A sum of about a thousand terms in fp32 is off by this many roundings.
SUM_ROUNDINGS = 16
CAST_LIKE_OPSET = 15
# The noisy copy of a file takes the number of the draw in this input.
DRAW = "rope_export.draw"
# A sine of this frequency is so fast that its values serve as noise.
NOISE_FREQUENCY = 12345.678
MAX_CAUSE_CHARACTERS = 200
NOT_PROVEN = (
    "Nothing was written. Export the model with `rope-export backbone`, and report this with the file."
)
FIXED_PAST = (
    "Nothing was written. The file takes its positions from the length of its past, which no longer says "
    "how many tokens came before. Export it with a position_ids input."
)


class OriginalFile(Reference):
    """Holds a file's outputs to those of the original file.

    The original decodes in its own way, so a file whose past was fixed is held to one whose past grows.
    """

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
        """Return the reference for a run of that same file, or of its repair.

        Args:
            original: The file that gives the expected outputs.
            run: The file that is compared with it.
            provider: What `run` runs on.
            model_sets_limits: Whether a model is compared too, and so says at which sizes the file must run.
            table_step: The step in which the tables of the repair are quantized, or 0 if they are not.
        """
        device_unit = FP16.roundoff if provider.fp16_only else 0.0
        least_unit = max(device_unit, table_step)
        precisions = output_precisions(original.model, original.signature)
        units = {
            name: max(least_unit, precision.arithmetic, precision.tables)
            for name, precision in precisions.items()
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
        """Take the arguments that `for_run` works out. Angles that both files compute alike get no noise."""
        self._model_sets_limits = model_sets_limits
        self._file = file
        self._feeder = file.feeder
        self._units = units
        self._same_angles = same_angles
        # A scenario has the outputs of each of its steps, or the error with which the original stopped.
        self._expected: dict[Scenario, list[Arrays] | str] = {}

    def prepare(self, scenarios: Sequence[Scenario], fixes_past: bool) -> None:
        """Run the original in every scenario, and keep its outputs.

        It runs ahead of the repaired file, to bound the memory, and with the same session options.

        Args:
            scenarios: Those that will be compared.
            fixes_past: Whether the repair fixes the length of the past.
        """
        session = open_session(self._file, CpuSession)
        self._fixes_past = fixes_past
        for number, scenario in enumerate(scenarios, start=1):
            # The runner leaves such a scenario out too.
            if scenario.is_too_long:
                continue
            try:
                with progress("the original's case", number, len(scenarios)):
                    self._expected[scenario] = list(self._play(session, scenario, {}))
            except RunError as error:
                self._expected[scenario] = str(error)

    def _play(self, session: Session, scenario: Scenario, extra_feeds: Arrays) -> Iterator[Arrays]:
        """Yield the outputs to compare at each step of the scenario."""
        cache = Cache(self._feeder.signature)
        for step in scenario.steps:
            if step.skipped:
                cache.tensors.clear()
                yield {}
                continue

            feeds = self._feeder.feeds(step, cache) | extra_feeds
            try:
                outputs = session.run(feeds)
            except RunError:
                if step.size.batch == 1:
                    raise
                outputs = self._one_sample_at_a_time(session, feeds, step.size.batch)
            cache.update(step, outputs)

            left_out = self._uncompared_presents(step)
            yield {name: array for name, array in outputs.items() if name not in left_out}

    def _uncompared_presents(self, step: Step) -> set[str | None]:
        """Return the names of the cache outputs in which two right files may differ at this step."""
        signature = self._feeder.signature
        names: set[str | None] = set(signature.unspecified_presents)
        # A present that is read back is judged by the steps that read it, where it holds padding.
        if self._fixes_past or step.mask is not None:
            names.update(entry.present for entry in signature.cache if entry.past)
        return names

    def _one_sample_at_a_time(self, session: Session, feeds: Arrays, batch: int) -> Arrays:
        """Run each sample of the batch alone, and join the outputs."""
        inputs = self._feeder.signature.inputs
        batch_axes = {info.name: info.axes.index("batch") for info in inputs if "batch" in info.axes}
        samples = []
        for row in range(batch):
            sample_feeds = {name: feeds[name].take([row], axis) for name, axis in batch_axes.items()}
            samples.append(session.run(feeds | sample_feeds))
        return {
            name: np.concatenate([np.atleast_1d(sample[name]) for sample in samples]) for name in samples[0]
        }

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        self._scenario = scenario
        self._draws = dict[int, list[Arrays]]()
        # The result must still run wherever `check` would run it.
        if isinstance(self._expected[scenario], str) and not scenario.plain:
            raise self._limit_error()
        return scenario.steps

    def _limit_error(self) -> ModelLimitError:
        cause = self._expected[self._scenario][:MAX_CAUSE_CHARACTERS]
        return ModelLimitError(f"the original file does not run there. {cause}")

    def confirm_runs(self, step: Step, feeds: Arrays) -> None:
        if isinstance(self._expected[self._scenario], str) and self._model_sets_limits:
            raise self._limit_error()

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        expected_steps = self._expected[self._scenario]
        step_index = self._scenario.steps.index(step)
        if isinstance(expected_steps, str):
            raise self._limit_error()

        counted_tokens = None if step.mask is None else step.mask[:, step.past :]
        margins = []
        for name, values in expected_steps[step_index].items():
            actual = outputs[name]
            if values.shape != actual.shape:
                shapes = f"{list(actual.shape)}, and was {list(values.shape)}"
                message = f"At {self._scenario.label}, {name} is {shapes}."
                raise WrongOutputError(finding(codes.MISMATCH, message, remedy=NOT_PROVEN))

            noise: Iterable[np.ndarray]
            if np.array_equal(values, actual):
                # The same bits need no estimate of the noise.
                noise = [np.zeros(())]
            else:
                noise = (self._noise(draw, step_index, name) for draw in range(1, DRAWS + 1))
            expected = Expected(self.name, name, values, self._units[name], counted_tokens, self.by_channel)
            margins.append(expected.margin(actual, noise))
        return margins

    def _noise(self, draw: int, step_index: int, name: str) -> np.ndarray:
        """Return what one draw of noise changes in an output.

        Draw 0 has no noise. It runs in the same session, so that the session's options, which move a
        quantized file's outputs, cancel out.
        """
        for missing_draw in {0, draw} - self._draws.keys():
            draw_feed = {DRAW: np.array(missing_draw, np.float32)}
            self._draws[missing_draw] = list(self._play(self._noisy_session, self._scenario, draw_feed))

        noisy = self._draws[draw][step_index][name].astype(np.float32)
        clean = self._draws[0][step_index][name].astype(np.float32)
        return noisy - clean if noisy.shape == clean.shape else np.zeros((), np.float32)

    @cached_property
    def _noisy_session(self) -> Session:
        """Open a copy in which each product gets the error of its rounding, and each angle that of fp32."""
        model = self._file.model.clone()
        unit = max(self._units.values()) + SUM_ROUNDINGS * FP32.roundoff
        if model.opset_imports[""] < CAST_LIKE_OPSET:
            raise_opset(model, CAST_LIKE_OPSET)
        content = Flow(model, self._feeder.signature).content
        draw = ir.val(DRAW, ir.DataType.FLOAT, [])
        model.graph.inputs.append(draw)
        products = {node.outputs[0] for node in model.graph if node.op_type in PRODUCTS} & content

        def noise_scale(node: ir.Node, index: int, value: ir.Value) -> float:
            """Return the share of itself by which this input of the node is moved."""
            if operator(node) in TRIGONOMETRY and not self._same_angles:
                return ANGLE_NOISE
            # Fused experts take the router's scores as their second input.
            deciding_input = 1 if "MoE" in node.op_type else 0
            if value in content and index == deciding_input:
                if node.op_type in QUANTIZER_NOISE:
                    return QUANTIZER_NOISE[node.op_type]
                if node.attributes.get_int("accuracy_level") == INT8_ARITHMETIC:
                    return QUANTIZER_NOISE["DynamicQuantizeMatMul"]
                if node.op_type in ROUTERS:
                    return SUM_ROUNDINGS * unit
            return unit if value in products else 0.0

        noisy_values: dict[tuple[ir.Value, float], ir.Value] = {}
        for node in list(model.graph):
            for index, value in enumerate(node.inputs):
                if value is None:
                    continue
                scale = noise_scale(node, index, value)
                if not scale:
                    continue
                if (value, scale) not in noisy_values:
                    noisy_values[value, scale] = _jittered(Editor(node), value, scale, draw)
                node.replace_input_with(index, noisy_values[value, scale])
        return open_session(self._file.with_model(model))

    def mismatch(self, scenario: Scenario, step: Step, margin: Margin) -> Finding:
        signature = self._feeder.signature
        lost_its_positions = self._fixes_past and not (
            signature.having(Role.POSITIONS, Role.COS) or signature.attends_by_length
        )
        message = f"The smallest size that fails is {scenario.label}: {margin}."
        if self.name == ON_THE_CPU:
            return finding(codes.MISMATCH, message, remedy=DEVICE)
        return finding(codes.MISMATCH, message, remedy=FIXED_PAST if lost_its_positions else NOT_PROVEN)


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
    """Return the value with a relative error whose root mean square is `scale`.

    A fast sine of the value stands in for RandomNormalLike, which onnxruntime lacks from opset 22.
    """
    in_fp32 = editor.op("Cast", value, to=ir.DataType.FLOAT)
    frequency = editor.op("Mul", draw, np.array(NOISE_FREQUENCY, np.float32))
    noise = editor.op("Sin", editor.op("Mul", in_fp32, frequency))
    relative_error = editor.op("Mul", noise, np.array(scale * np.sqrt(2), np.float32))
    error = editor.op("Mul", relative_error, in_fp32)
    return editor.op("CastLike", editor.op("Add", in_fp32, error), value)
