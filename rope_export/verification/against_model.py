"""A whole file against its eager model: the scenarios, every output, and the control."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from rope_export.backbones.eager import Backbone
from rope_export.backbones.inputs import Image, OnlyExamples
from rope_export.core import codes
from rope_export.core.dtypes import BF16, FP16
from rope_export.core.findings import finding
from rope_export.core.results import Report, Subject
from rope_export.core.scenarios import Scenario
from rope_export.core.sizes import Size
from rope_export.onnx_files.precision import output_precisions, quantized_outputs
from rope_export.onnx_files.reading import OpenModel
from rope_export.onnx_files.roles import DESCRIBE_THEM
from rope_export.runtimes.providers import Provider
from rope_export.verification.control import run_control
from rope_export.verification.eager import EagerReference
from rope_export.verification.loop import running
from rope_export.verification.model_inputs import ModelInputs
from rope_export.verification.model_scenarios import Limits, Reach, model_scenarios
from rope_export.verification.rope.sweep import SIDES
from rope_export.verification.routers import with_routes_shown

ONE_SIZE = "The file takes any size, and the model's inputs are known at one only."


@dataclass(frozen=True)
class ModelComparison:
    backbone: Backbone
    source: OpenModel
    # The file that `source` describes, and a folder for a copy of it.
    path: Path
    scratch: Path
    provider: Provider
    subject: Subject

    def run(
        self,
        report: Report,
        asked: Sequence[Size],
        limits: Limits,
        branches: Sequence[Size] = (),
        is_further: bool = False,
        example: Scenario | None = None,
    ) -> None:
        backbone, model, subject = self.backbone, self.source.model, self.subject
        inputs, quantized = ModelInputs(backbone, model, list(asked)), quantized_outputs(model)
        signature, first = inputs.feeder.signature, len(report.cases)
        backbone.lift_bf16()
        report.notes += () if is_further else backbone.notes
        for name in () if is_further else inputs.dropped:
            report.add_finding(subject, finding(codes.DROPPED_INPUT, f"The file has no input {name}."))
        reference = EagerReference(backbone, inputs, self._units(inputs), quantized)
        own_last = SIDES - 1 if backbone.inputs.grid else backbone.context and backbone.context - 1
        reach = Reach(
            limits.last_of(None if backbone.inputs.grid and limits.rope_is_compared else own_last),
            not limits.rope_is_compared,
            backbone.thresholds,
            backbone.windows,
            branches,
            backbone.inputs.batched,
            inputs.takes_positions,
            inputs.takes_padding,
            odd_images=isinstance(backbone.inputs, Image),
            must_reach_thresholds=not limits.rope_is_compared,
            example=example,
        )
        if not reference.name:
            reach = replace(reach, must_reach_last=False, thresholds=(), windows=(), compared=False)
        if is_further:
            reach = replace(reach, must_reach_last=False, thresholds=(), windows=(), long_inputs=False)
        scenarios = model_scenarios(signature, backbone.inputs.grid, asked, reach)
        if isinstance(backbone.inputs, OnlyExamples) and example:
            scenarios = [example]
            if not signature.static and not is_further:
                report.add_finding(subject, finding(codes.UNTESTED_RANGE, ONE_SIZE, remedy=DESCRIBE_THEM))
        content = with_routes_shown(self.source, signature, self.scratch / "routed.onnx") or self.path
        with running(content, model, self.provider, inputs.feeder, subject, report) as runner:
            passed = runner.run(scenarios, [reference])
            if (
                passed
                and not is_further
                and runner.session
                and reference.evidence
                and all(case.status != "failed" for case in report.cases[first:])
            ):
                run_control(runner, reference, passed)
        if is_further:
            return
        for name in reference.unmatched:
            report.add_finding(
                subject, finding(codes.UNMATCHED_OUTPUT, f"{name} is none of the model's outputs.")
            )
        with np.errstate(all="ignore"):
            report.signal_to_noise = {
                name: float(10 * np.log10(signal / noise))
                for name, (signal, noise) in reference.powers.items()
            }

    def _units(self, inputs: ModelInputs) -> dict[str, float]:
        """Weights lose nothing in a narrow type that holds them exactly, as it does most checkpoints'."""
        precisions = output_precisions(self.source.model, inputs.feeder.signature)
        least = FP16.roundoff if self.provider.fp16_only else 0.0
        exact = {
            dtype.roundoff
            for dtype, narrow in ((FP16, torch.float16), (BF16, torch.bfloat16))
            if any(each.weights == dtype.roundoff > each.arithmetic for each in precisions.values())
            and all(torch.equal(p, p.to(narrow).to(p.dtype)) for p in self.backbone.module.parameters())
        }
        return {
            name: max(least, each.arithmetic, each.tables, 0 if each.weights in exact else each.weights)
            for name, each in precisions.items()
        }
