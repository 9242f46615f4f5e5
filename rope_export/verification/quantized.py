"""A quantized file against its model: its weights, its graph without the rounding, and what that loses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rope_export.backbones.eager import Backbone
from rope_export.core import codes
from rope_export.core.errors import RunError
from rope_export.core.findings import finding
from rope_export.core.observations import Observations
from rope_export.core.outcomes import MIN_SNR, OUTPUTS, Failed, Gap, Outcome, Passed, Unknown
from rope_export.core.sizes import counted
from rope_export.core.stages import stage
from rope_export.onnx_files.external_data import load_nested_tensors
from rope_export.onnx_files.quantized_tensors import Dequantized
from rope_export.onnx_files.reading import SMALLEST_WEIGHT_BYTES, OpenModel
from rope_export.rewrite.float_twin import FloatTwin, NoTwinError, QuantizedConstant
from rope_export.runtimes.providers import CPU
from rope_export.verification.against_model import ModelComparison
from rope_export.verification.model_weights import ModelWeights
from rope_export.verification.suspects import Context

# That of 7 bits, as a share of a constant's largest value. A coarser constant does not widen the budget more.
MAX_CONSTANT_ERROR = 2**-7
# The twin shows nothing of a calibrated range. Below this ratio, in dB, such ranges have left mostly noise.
MIN_SNR_OF_ACTIVATIONS = 3.0
NOT_MATCHED = "its quantized weights could not be matched"
TWIN_NOTE = (
    "{} matched the model's, to within the quantizer. The outputs were compared with the model's own "
    "weights in their place, and with no activation rounded."
)
UNREAD_TABLES = "The file quantizes values that follow from the positions, and its RoPE was not compared."
NAME_THE_ROPE = "Compare it with a config.json or a spec file, or compare its float version with this model."


def examine_quantized(comparison: ModelComparison, min_snr: float | None) -> Observations:
    """Run the file as it is, and compare its float twin with the model."""
    observed = comparison.measure()
    if not observed.is_clean:
        return observed
    stage("Matching the quantized weights")
    try:
        twin = FloatTwin(comparison.source.model, comparison.feeder)
    except (NoTwinError, RunError) as error:
        observed.outcomes.append(_unproven(f"Its weights could not be read: {str(error).rstrip('.')}."))
        observed.outcomes += _judged_ratios(observed.signal_to_noise, min_snr)
        return observed
    observed.extend(_compare_twin(twin, comparison))
    if twin.quantizes_tables and not comparison.limits.rope_is_compared:
        found = finding(codes.ROPE_UNREADABLE, UNREAD_TABLES, remedy=NAME_THE_ROPE)
        observed.outcomes.append(Unknown(OUTPUTS, "its tables are quantized", found))
    observed.outcomes += _judged_ratios(observed.signal_to_noise, min_snr)
    if min_snr is None:
        if twin.has_calibrated_ranges:
            observed.outcomes += _too_noisy(observed.signal_to_noise, MIN_SNR_OF_ACTIVATIONS, "mostly noise")
        reason = "the file is quantized, and there is no --min-snr"
        observed.outcomes.append(Unknown(OUTPUTS, reason, gap=Gap.QUANTIZATION_LOSS))
    return observed


def _compare_twin(twin: FloatTwin, comparison: ModelComparison) -> Observations:
    path = comparison.scratch / "twin.onnx"
    matching = _Matching(_weights_of(comparison.backbone))
    source = matching.save(twin, path)
    if matching.unrelated:
        message = f"{_named(matching.unrelated)} none of the model's, or too coarse to tell."
        return Observations(outcomes=[Failed(OUTPUTS, finding(codes.WEIGHTS, message))])
    if matching.related:
        message = f"{_named(matching.related)} like the model's, but further off than the quantizer explains."
        return Observations(outcomes=[_unproven(message)])
    subject = replace(comparison.subject, label=f"{comparison.subject.label} without its rounding")
    observed = replace(
        comparison,
        source=source,
        path=path,
        provider=CPU,
        subject=subject,
        least_unit=matching.constant_error,
        context=Context.WEIGHTS_ARE_MATCHED,
    ).compare_in_place_of_the_file()
    observed.notes.append(TWIN_NOTE.format(counted(matching.matched, "quantized weight")))
    return observed


def _weights_of(backbone: Backbone) -> ModelWeights:
    tensors = (*backbone.module.parameters(), *backbone.module.buffers())
    return ModelWeights([each.detach().float().numpy() for each in tensors if each.is_floating_point()])


@dataclass
class _Matching:
    """Puts the model's weights into a twin, and records which of the file's it could not find."""

    weights: ModelWeights
    matched: int = 0
    # The names of weights that are like none of the model's, and of those that are only like one.
    unrelated: list[str] = field(default_factory=list)
    related: list[str] = field(default_factory=list)
    # The largest relative error of a constant that is no weight, such as a table, and so stays as it is.
    constant_error: float = 0.0

    def save(self, twin: FloatTwin, path: Path) -> OpenModel:
        """Each tensor is matched as it is written, so that only one is in memory at a time."""
        for constant in twin.constants:
            value = constant.placeholder
            assert value.dtype is not None and value.shape is not None
            exact = partial(self._exact, constant, twin.is_weight(constant), value.dtype)
            value.const_value = ir.LazyTensor(exact, value.dtype, value.shape, name=value.name)
        load_nested_tensors(twin.model)
        ir.save(twin.model, path, "protobuf", f"{path.name}.data", SMALLEST_WEIGHT_BYTES)
        return OpenModel(ir.load(path, "protobuf"), path.parent)

    def _exact(self, constant: QuantizedConstant, is_weight: bool, dtype: ir.DataType) -> ir.TensorProtocol:
        quantized = constant.load()
        match = self.weights.match(quantized) if quantized.values.size > 1 else None
        if match and match.values is not None:
            self.matched += 1
            return ir.tensor(np.ascontiguousarray(match.values, dtype.numpy()))
        if match and is_weight and not _only_moves_channels(quantized.values):
            (self.related if match.is_related else self.unrelated).append(constant.name)
        else:
            self.constant_error = max(self.constant_error, _relative_error(quantized))
        return ir.tensor(quantized.values.astype(dtype.numpy(), order="C"))


def _only_moves_channels(matrix: np.ndarray) -> bool:
    """Some files swap the channels of each pair by a product, whose matrix is no weight of the model."""
    return matrix.ndim == 2 and bool(((matrix != 0).sum(axis=0) == 1).all())


def _relative_error(quantized: Dequantized) -> float:
    largest, step = float(np.abs(quantized.values).max(initial=0)), float(quantized.steps.max(initial=0))
    # A lone number is the end of its own range, where the quantizer holds it exactly.
    if not largest or quantized.values.size == 1:
        return 0.0
    return min(step / 2 / largest, MAX_CONSTANT_ERROR)


def _named(names: list[str]) -> str:
    if len(names) == 1:
        return f"The quantized weight {names[0]} is"
    return f"{len(names)} quantized weights, such as {names[0]}, are"


def _unproven(message: str) -> Unknown:
    return Unknown(OUTPUTS, NOT_MATCHED, finding(codes.WEIGHTS, message), Gap.QUANTIZED_WEIGHTS)


def _judged_ratios(ratios: Mapping[str, float], min_snr: float | None) -> list[Outcome]:
    if min_snr is None:
        return []
    if not ratios:
        return [Unknown(MIN_SNR, "no output was measured")]
    return _too_noisy(ratios, min_snr, "below --min-snr") or [Passed(MIN_SNR)]


def _too_noisy(ratios: Mapping[str, float], least: float, verdict: str) -> list[Outcome]:
    low = {name: ratio for name, ratio in ratios.items() if math.isnan(ratio) or ratio < least}
    messages = (
        f"{name} is {verdict}: its signal-to-noise ratio is {ratio:.1f} dB, and the limit {least:g} dB."
        for name, ratio in low.items()
    )
    return [Failed(MIN_SNR, finding(codes.LOW_SNR, message)) for message in messages]
