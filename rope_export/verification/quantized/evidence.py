"""Compares a quantized file with its model: its weights, its graph without the rounding, and what that loses.

The *float twin* is a copy of the file that rounds no activation, and has the model's own weights in the place
of the quantized ones. It can be compared with the model as strictly as any float file.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from rope_export.backbones.reference.backbone import Backbone
from rope_export.core.errors import RunError
from rope_export.core.sizes import counted
from rope_export.onnx_files.external_data import load_nested_tensors
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.quantized_tensors import Dequantized
from rope_export.onnx_files.reading import SMALLEST_WEIGHT_BYTES
from rope_export.rewrite.quantized.float_twin import FloatTwin, NoTwinError, QuantizedConstant
from rope_export.runtimes.providers import CPU
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.excuses import Problem
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import MIN_SNR, OUTPUTS, Failed, Gap, Outcome, Passed, Unknown
from rope_export.verification.outputs.evidence import ModelComparison, Ratio
from rope_export.verification.quantized.calibration import quantizer_ratios
from rope_export.verification.quantized.model_weights import ModelWeights
from rope_export.verification.remedies import Context

# This is the error of 7 bits, as a share of a constant's largest value. A coarser constant does not widen the
# budget more.
MAX_CONSTANT_ERROR = 2**-7
# Below this signal-to-noise ratio, in dB, a value is mostly noise. An unrelated model has about -3.
MOSTLY_NOISE = 3.0
TWIN_FILE = "twin.onnx"
OTHER_RANGES = (
    "Its range does not suit its values. Leave that node out of the quantization, or give it more bits. "
    "If the loss is acceptable, say how much with --min-snr."
)
NOT_MATCHED = "its quantized weights could not be matched"
TWIN_NOTE = (
    "{} matched the model's, to within the quantizer. The outputs were compared with the model's own "
    "weights in their place, and with no activation rounded."
)
UNREAD_TABLES = "The file quantizes values that follow from the positions, and its RoPE was not compared."
NAME_THE_ROPE = "Compare it with a config.json or a spec file, or compare its float version with this model."


def examine_quantized(comparison: ModelComparison, min_snr: float | None) -> Observations:
    """Run the file as it is, and compare its float twin with the model.

    Args:
        comparison: The quantized file and its model.
        min_snr: The lowest signal-to-noise ratio that the user accepts in an output, in dB, if one was given.
    """
    observed, ratios = comparison.measure()
    if any(isinstance(outcome, Failed) for outcome in observed.outcomes):
        return observed
    if min_snr is None:
        # The comparison of the twin reports the cases that did not run.
        observed.outcomes = [outcome for outcome in observed.outcomes if outcome.claim != MIN_SNR]

    stage("Matching the quantized weights")
    try:
        twin = FloatTwin(comparison.file.model, comparison.feeder)
        twin_file, matching = _with_the_models_weights(twin, comparison)
    except (NoTwinError, RunError) as error:
        observed.outcomes += _unproven(f"Its weights could not be read: {_cause(error)}.", ratios, min_snr)
        return observed
    if matching.unlike or matching.too_far:
        observed.outcomes += _unproven(matching.complaint, ratios, min_snr)
        return observed

    observed.extend(_compare_twin(twin_file, matching, comparison))
    if twin.quantizes_tables and not comparison.limits.rope_is_compared:
        unreadable = finding(codes.ROPE_UNREADABLE, UNREAD_TABLES, remedy=NAME_THE_ROPE)
        observed.outcomes.append(Unknown(OUTPUTS, "its tables are quantized", unreadable))

    blocked = _blocked_signals(twin, twin_file, comparison)
    if min_snr is not None:
        observed.warnings += [
            replace(outcome.finding, severity="warning") for outcome in blocked if outcome.finding
        ]
        observed.outcomes += _held_to(min_snr, ratios)
        return observed

    if twin.has_calibrated_ranges:
        # The twin shows nothing of what those ranges lose.
        observed.outcomes += blocked or _mostly_noise(ratios)
    reason = "the file is quantized, and there is no --min-snr"
    observed.outcomes.append(Unknown(OUTPUTS, reason, gap=Gap.QUANTIZATION_LOSS))
    return observed


def _with_the_models_weights(twin: FloatTwin, comparison: ModelComparison) -> tuple[OnnxFile, "_Matching"]:
    """Write the twin with the model's weights, and return that file and what was matched."""
    matching = _Matching(_weights_of(comparison.backbone))
    path = comparison.scratch / TWIN_FILE
    model = matching.save(twin, path)
    return comparison.file.with_model(model, path.parent).stored_at(path), matching


def _compare_twin(twin_file: OnnxFile, matching: "_Matching", comparison: ModelComparison) -> Observations:
    is_part = comparison.context is Context.PART_OF_THE_MODEL
    twin_comparison = replace(
        comparison,
        file=twin_file,
        provider=CPU,
        subject=replace(comparison.subject, label=f"{comparison.subject.label} without its rounding"),
        least_unit=matching.constant_error,
        context=comparison.context if is_part else Context.WEIGHTS_ARE_MATCHED,
    )
    observed = twin_comparison.compare_in_place_of_the_file()
    observed.notes.append(TWIN_NOTE.format(counted(matching.matched, "quantized weight")))
    return observed


def _blocked_signals(twin: FloatTwin, twin_file: OnnxFile, comparison: ModelComparison) -> list[Problem]:
    """Return a problem if mostly noise gets through any quantizer of activations, or if none was tried."""
    try:
        ratios = quantizer_ratios(twin_file, twin.roundings, comparison.feeder, twin.step)
    except RunError as error:
        message = f"The ranges of its quantizers were not tried: {_cause(error)}."
        return [Unknown(OUTPUTS, "its quantizers could not be tried", finding(codes.NOT_CHECKED, message))]

    # A ratio of NaN must count as blocked too.
    blocked = [name for name, ratio in ratios.items() if not ratio >= MOSTLY_NOISE]
    if not blocked:
        return []
    message = (
        f"Mostly noise gets through {len(blocked)} of its {len(ratios)} quantizers. The first is "
        f"{blocked[0]}, whose signal-to-noise ratio is {ratios[blocked[0]]:.1f} dB."
    )
    return [Failed(MIN_SNR, finding(codes.LOW_SNR, message, remedy=OTHER_RANGES))]


def _weights_of(backbone: Backbone) -> ModelWeights:
    module = backbone.module
    tensors = (*module.parameters(), *module.buffers(), *_with_layer_scales(module))
    return ModelWeights([tensor.detach().float().numpy() for tensor in tensors if tensor.is_floating_point()])


def _with_layer_scales(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yield the weights of each block times its layer scales, which an exporter may have folded into them."""
    for name, scale in module.named_parameters():
        block = re.match(r".*\.\d+(?=\.)", name)
        if block and scale.ndim == 1 and not name.endswith(("weight", "bias")):
            for weight in module.get_submodule(block[0]).parameters():
                if weight.ndim in (1, 2) and len(weight) == len(scale):
                    yield (weight.detach().t() * scale.detach()).t()


@dataclass
class _Matching:
    """Puts the model's weights into a twin, and records which of the file's it could not find."""

    weights: ModelWeights
    matched: int = 0
    # The weights that were not found: those like none of the model's, and those too far from the likest.
    unlike: list[str] = field(default_factory=list)
    too_far: list[str] = field(default_factory=list)
    # The largest relative error of a constant that is no weight, such as a table, and so stays as it is.
    constant_error: float = 0.0

    @property
    def complaint(self) -> str:
        if self.unlike:
            return f"{_sentence_start(self.unlike)} not the model's, or rounded too coarsely to match."
        return (
            f"{_sentence_start(self.too_far)} like the model's, but further off than the quantizer explains."
        )

    def save(self, twin: FloatTwin, path: Path) -> ir.Model:
        """Write the twin, and fill in the fields above.

        Each tensor is matched only as it is written, so that one alone is in memory at a time.
        """
        for constant in twin.constants:
            value = constant.placeholder
            assert value.dtype is not None and value.shape is not None
            load = partial(self._float_tensor, constant, twin.is_weight(constant), value.dtype)
            value.const_value = ir.LazyTensor(load, value.dtype, value.shape, name=value.name)
        load_nested_tensors(twin.model)
        ir.save(twin.model, path, "protobuf", f"{path.name}.data", SMALLEST_WEIGHT_BYTES)
        return ir.load(path, "protobuf")

    def _float_tensor(
        self, constant: QuantizedConstant, is_weight: bool, dtype: ir.DataType
    ) -> ir.TensorProtocol:
        """Return the model's weight behind a constant, or else the constant dequantized, and record which."""
        quantized = constant.load()
        match = self.weights.match(quantized) if quantized.values.size > 1 else None
        if match and match.values is not None:
            self.matched += 1
            return ir.tensor(np.ascontiguousarray(match.values, dtype.numpy()))

        if match and is_weight and not _only_moves_channels(quantized.values):
            if match.is_related:
                self.too_far.append(constant.name)
            else:
                self.unlike.append(constant.name)
        else:
            self.constant_error = max(self.constant_error, _relative_error(quantized))
        return ir.tensor(quantized.values.astype(dtype.numpy(), order="C"))


def _only_moves_channels(matrix: np.ndarray) -> bool:
    """Tell whether each column of the matrix picks one channel.

    Some files swap the channels of each pair by a product, whose matrix is no weight of the model.
    """
    return matrix.ndim == 2 and bool(((matrix != 0).sum(axis=0) == 1).all())


def _relative_error(quantized: Dequantized) -> float:
    """Return the most that rounding can have moved a constant, as a share of its largest value."""
    largest = float(np.abs(quantized.values).max(initial=0))
    step = float(quantized.steps.max(initial=0))
    # A lone number is the end of its own range, where the quantizer holds it exactly.
    if not largest or quantized.values.size == 1:
        return 0.0
    return min(step / 2 / largest, MAX_CONSTANT_ERROR)


def _sentence_start(names: list[str]) -> str:
    if len(names) == 1:
        return f"The quantized weight {names[0]} is"
    return f"{len(names)} quantized weights, such as {names[0]}, are"


def _cause(error: Exception) -> str:
    return str(error).rstrip(".")


def _unproven(message: str, ratios: Mapping[str, Ratio], min_snr: float | None) -> list[Outcome]:
    """Return the outcomes for a file whose weights could not be matched.

    Only --min-snr can then stand in for the weights, and never for a file that gives mostly noise.
    """
    unknown = Unknown(OUTPUTS, NOT_MATCHED, finding(codes.WEIGHTS, message), Gap.QUANTIZED_WEIGHTS)
    if min_snr is None:
        return [unknown]
    return [unknown, *(_mostly_noise(ratios) or _held_to(min_snr, ratios))]


def _held_to(min_snr: float, ratios: Mapping[str, Ratio]) -> list[Outcome]:
    if not ratios:
        return [Unknown(MIN_SNR, "no output was measured")]
    return _failures_below(min_snr, ratios, "below --min-snr") or [Passed(MIN_SNR)]


def _mostly_noise(ratios: Mapping[str, Ratio]) -> list[Outcome]:
    return _failures_below(MOSTLY_NOISE, ratios, "mostly noise")


def _failures_below(limit: float, ratios: Mapping[str, Ratio], verdict: str) -> list[Outcome]:
    """Return a failure for each output whose ratio is below the limit, or is NaN."""
    failures: list[Outcome] = []
    for name, ratio in ratios.items():
        if ratio.decibels >= limit:
            continue
        message = (
            f"At {ratio.case}, {name} is {verdict}: its signal-to-noise ratio is {ratio.decibels:.1f} dB, "
            f"and the limit {limit:g} dB."
        )
        failures.append(Failed(MIN_SNR, finding(codes.LOW_SNR, message)))
    return failures
