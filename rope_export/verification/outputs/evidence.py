"""Compares a whole file with its eager model: runs the scenarios, checks every output, runs the control."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rope_export.backbones.inputs import Image, OnlyExamples
from rope_export.backbones.reference.backbone import Backbone
from rope_export.core.dtypes import BF16, FP16
from rope_export.core.scenarios import Scenario
from rope_export.core.sizes import Size
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.roles import DESCRIBE_THEM
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.precision import Precision, output_precisions, quantized_outputs
from rope_export.runtimes.providers import Provider
from rope_export.verdict import codes
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import (
    FURTHER_OUTPUTS,
    MIN_SNR,
    OUTPUTS,
    RULES,
    RUNS,
    Claim,
    Failed,
    Gap,
    Outcome,
    Unknown,
)
from rope_export.verdict.results import Subject
from rope_export.verification.file_range import OutputRange
from rope_export.verification.outputs.budget import decibels
from rope_export.verification.outputs.control import run_control
from rope_export.verification.outputs.eager_reference import EagerReference
from rope_export.verification.outputs.features import feature_view
from rope_export.verification.outputs.model_inputs import ModelInputs
from rope_export.verification.outputs.routers import with_routes_shown
from rope_export.verification.remedies import Context
from rope_export.verification.running.runner import Runner, running
from rope_export.verification.scenarios.whole_models import Reach, model_scenarios

ONE_SIZE = "The file takes any size, and the model's inputs are known at one only."
NO_CACHED_STEP = "The file is a decoder, and no cached step could be compared with the model's."


class Ratio(NamedTuple):
    """An output's signal-to-noise ratio in one case."""

    decibels: float
    case: str


@dataclass(frozen=True)
class ModelComparison:
    """One file and its model, with the ways in which they can be compared."""

    backbone: Backbone
    # Its signature has the limits that it was shown to have.
    file: OnnxFile
    # A folder for edited copies of the file.
    scratch: Path
    provider: Provider
    subject: Subject
    limits: OutputRange
    # The sizes that the user named.
    asked: Sequence[Size] = ()
    # The sizes at which the trace's own assumptions fail.
    branches: Sequence[Size] = ()
    # A scenario on the user's own inputs.
    example: Scenario | None = None
    context: Context = Context.NOTHING
    # A roundoff that the file's types do not show, such as that of a dequantized table.
    least_unit: float = 0.0
    # The user's picture, if the example was made from one.
    picture: np.ndarray | None = None

    @property
    def feeder(self) -> Feeder:
        return self._inputs.feeder

    def compare(self) -> Observations:
        """Compare every output of a float file, and run the control."""
        reference = self._reference()
        with self._running() as runner:
            passed = runner.run(self._scenarios(self._reach), [reference])
            observed = runner.observed(RUNS, [OUTPUTS])
            if observed.went_to_its_end(OUTPUTS):
                cache_is_untested = self.file.signature.decodes and not runner.compared_a_cached_step
                if cache_is_untested and self._has_room_to_decode:
                    untested = finding(codes.UNTESTED_RANGE, NO_CACHED_STEP)
                    observed.outcomes.append(Unknown(OUTPUTS, "no cached step ran", untested))
                if self.backbone.has_rope:
                    observed.extend(run_control(runner, reference, passed))

        observed.extend(self._feature_view(reference))
        observed.notes += self.backbone.notes
        observed.outcomes += self._interface_outcomes(reference)
        return observed

    def compare_in_place_of_the_file(self) -> Observations:
        """Compare a copy that we made. If that does not run, it shows nothing about the file."""
        observed = replace(self, picture=None).compare()
        run_outcomes = [outcome for outcome in observed.outcomes if outcome.claim == RUNS]
        observed.outcomes = [outcome for outcome in observed.outcomes if outcome.claim != RUNS]
        for outcome in run_outcomes:
            if isinstance(outcome, Failed):
                message = (
                    f"The file could not be run with its quantizers taken out. {outcome.finding.message}"
                )
                not_checked = finding(codes.NOT_CHECKED, message)
                observed.outcomes.append(
                    Unknown(OUTPUTS, "it does not run without its rounding", not_checked)
                )
        return observed

    def measure(self) -> tuple[Observations, dict[str, Ratio]]:
        """Run a quantized file in every case, and return each output's lowest ratio without judging it."""
        reference = self._reference(unjudged={info.name for info in self.file.signature.outputs})
        with self._running() as runner:
            runner.run(self._scenarios(self._reach), [reference])

        quantized = quantized_outputs(self.file.model)
        lowest = {}
        for name, cases in reference.powers.items():
            # A case that has only padding or infinities has no ratio.
            ratios = [Ratio(decibels(*powers), case) for case, powers in cases.items() if powers.any()]
            if name in quantized and ratios:
                lowest[name] = min(ratios)

        # A required case that did not run leaves the ratio unknown.
        observed = runner.observed(RUNS, [MIN_SNR])
        observed.signal_to_noise = {name: ratio.decibels for name, ratio in lowest.items()}
        observed.extend(self._feature_view(reference))
        return observed, lowest

    def compare_on_device(self, claim: Claim, tries_guard: bool) -> Observations:
        """Compare the file on its provider, on short inputs only.

        Once the file is right on the CPU, those are enough to show the device's arithmetic.

        Args:
            claim: The claim that the outcomes are recorded under.
            tries_guard: Whether to try the first position past the file's range too.
        """
        reach = replace(
            self._reach,
            must_reach_last=False,
            thresholds=(),
            windows=(),
            long_inputs=False,
            tries_guard=tries_guard,
        )
        reference = self._reference()
        with self._running() as runner:
            runner.run(self._scenarios(reach), [reference])
        observed = runner.observed(claim)
        observed.extend(self._feature_view(reference))
        return observed

    def _feature_view(self, reference: EagerReference) -> Observations:
        grid = self.example.steps[0].size.grid if self.example else None
        if self.picture is None or grid is None:
            return Observations()
        return feature_view(self.picture, grid, reference.on_example, self.subject)

    @cached_property
    def _inputs(self) -> ModelInputs:
        return ModelInputs(self.backbone, self.file.model, list(self.asked), self.file.signature)

    @property
    def _has_room_to_decode(self) -> bool:
        """Tell whether two steps fit in the file's cache and in its range.

        A step that fills either at once has no cached step after it.
        """
        signature = self.file.signature
        last_position = self._reach.last_position
        position_count = None if last_position is None else last_position + 1
        room = min(signature.capacity or np.inf, position_count or np.inf)
        tokens_per_step = signature.fixed("tokens") or 1
        return room >= 2 * tokens_per_step

    def _reference(self, unjudged: set[str] | None = None) -> EagerReference:
        self.backbone.lift_bf16()
        return EagerReference(self.backbone, self._inputs, self._units(), unjudged or set(), self.context)

    @contextmanager
    def _running(self) -> Iterator[Runner]:
        """Yield a runner of the file, or of a copy that also returns its routers' choices."""
        file = self.file.fed_by(self.feeder)
        routed_path = with_routes_shown(file, self.scratch / "routed.onnx")
        if routed_path:
            file = file.stored_at(routed_path)
        with running(file, self.provider, self.subject) as runner:
            yield runner

    @property
    def _reach(self) -> Reach:
        backbone = self.backbone
        limits = self.limits
        return Reach(
            last_position=limits.last_position,
            must_reach_last=not limits.rope_is_compared,
            thresholds=backbone.thresholds,
            windows=backbone.windows,
            boundaries=limits.boundaries,
            branches=self.branches,
            batched=backbone.inputs.batched,
            takes_positions=self._inputs.takes_positions,
            takes_padding=self._inputs.takes_padding,
            odd_images=isinstance(backbone.inputs, Image),
            must_reach_thresholds=not limits.rope_is_compared,
            example=self.example,
        )

    def _scenarios(self, reach: Reach) -> list[Scenario]:
        if isinstance(self.backbone.inputs, OnlyExamples) and self.example:
            return [self.example]
        return model_scenarios(self.feeder.signature, self.backbone.inputs.grid, self.asked, reach)

    def _interface_outcomes(self, reference: EagerReference) -> Iterator[Outcome]:
        """Yield an outcome for each dropped input, for untested sizes, and for each unmatched output."""
        for name in self._inputs.dropped:
            yield Failed(RULES, finding(codes.DROPPED_INPUT, f"The file has no input {name}."))

        if isinstance(self.backbone.inputs, OnlyExamples) and not self.feeder.signature.static:
            untested = finding(codes.UNTESTED_RANGE, ONE_SIZE, remedy=DESCRIBE_THEM)
            yield Unknown(OUTPUTS, "only one size was compared", untested)

        for name in reference.unmatched:
            unmatched = finding(codes.UNMATCHED_OUTPUT, f"{name} is none of the model's outputs.")
            if reference.has_all_results:
                yield Unknown(FURTHER_OUTPUTS, f"the model has no {name}", unmatched, Gap.FURTHER_OUTPUT)
            else:
                yield Unknown(OUTPUTS, f"the model has no {name}", unmatched)

    def _units(self) -> dict[str, float]:
        """Return the largest unit roundoff behind each output."""
        precisions = output_precisions(self.file.model, self.feeder.signature)
        device_unit = FP16.roundoff if self.provider.fp16_only else 0.0
        least_unit = max(device_unit, self.least_unit)
        lossless_units = self._lossless_weight_units(precisions.values())

        units = {}
        for name, precision in precisions.items():
            weight_unit = 0 if precision.weights in lossless_units else precision.weights
            units[name] = max(least_unit, precision.arithmetic, precision.tables, weight_unit)
        return units

    def _lossless_weight_units(self, precisions: Collection[Precision]) -> set[float]:
        """Return the roundoffs of the file's narrow weight types that hold the model's weights exactly.

        Weights lose nothing in such a type, and that is so for most checkpoints.
        """
        units = set()
        for dtype, torch_dtype in ((FP16, torch.float16), (BF16, torch.bfloat16)):
            only_weights_are_narrow = any(
                precision.weights == dtype.roundoff and dtype.roundoff > precision.arithmetic
                for precision in precisions
            )
            if only_weights_are_narrow and _holds_weights_exactly(torch_dtype, self.backbone.module):
                units.add(dtype.roundoff)
        return units


def _holds_weights_exactly(dtype: torch.dtype, module: torch.nn.Module) -> bool:
    return all(torch.equal(weight, weight.to(dtype).to(weight.dtype)) for weight in module.parameters())
