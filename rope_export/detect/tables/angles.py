"""Angles that are ruined in half precision: by the file itself, or by a device that computes in fp16."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError, RunError
from rope_export.core.trial_sizes import ANGLE_PROBE
from rope_export.detect.probes import probe_step
from rope_export.detect.sites import Detection
from rope_export.detect.tables.table import narrow_angles
from rope_export.onnx_files.dataflow import TRIGONOMETRY
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding

# From here on, one rounding to fp16 moves an angle by more than 0.015.
RUINED_FROM = 32
FAR_POSITION = 100
QUANTIZED = "The file quantizes its positions or angles, so it is wrong past those that it was calibrated on."
KEEP_THEM_WIDE = (
    "Keep the positions, the frequencies and their product in fp32, and convert only cos and sin. "
    "`rope-export fix --against` puts the model's tables in their place."
)


def angle_findings(found: Detection, fp16_device: bool) -> Iterator[Finding]:
    """Errors where the file or the device has them in half precision, and otherwise warnings."""
    evaluator = found.evaluator
    flow = found.evaluator.flow
    signature = found.evaluator.feeder.signature
    nodes = {
        angles: node
        for node in flow.order
        if operator(node) in TRIGONOMETRY and (angles := node.inputs[0]) and angles not in flow.content
        # In a graph of fixed sizes, a converter computes ahead of time whatever no input decides.
        if angles in flow.varying or not signature.static
    }
    [larger] = ANGLE_PROBE.of(signature.two_dimensional)
    far = evaluator.at(probe_step(signature, larger, FAR_POSITION))
    for angles, node in nodes.items():
        if (near := next((probe for probe in found.probes if probe.runs(node)), None)) is None:
            continue
        small = _largest(near, angles)
        where = (
            f"{far.step.size}, from position {FAR_POSITION}" if signature.takes_positions else far.step.size
        )
        try:
            large = _largest(far, angles)
        except UnknownError:
            raise
        except (RunError, RequestError):  # The model ends before that size.
            large = small
            where = "a small size"
        narrow = narrow_angles([node], near)
        if narrow and narrow[0] == "quantized" and not signature.two_dimensional and angles in flow.varying:
            yield finding(codes.ROPE_POSITIONS, QUANTIZED, narrow[1])
            return
        grows = large > 2 * small > 0
        if not grows and large < RUINED_FROM:
            continue
        told = f"An angle reaches {large:.0f} at {where}{', and grows with the size' if grows else ''}."
        if narrow and narrow[0] != "quantized":
            message = f"{told} The file holds it in {narrow[0]}, so it is wrong on any device."
            yield replace(finding(codes.FP16_ANGLES, message, narrow[1], KEEP_THEM_WIDE), severity="error")
        elif fp16_device:
            yield replace(finding(codes.FP16_ANGLES, told, node), severity="error")
        else:
            yield finding(
                codes.FP16_ANGLES, f"{told} That is wrong only on a device that computes in fp16.", node
            )


def _largest(evaluation: Evaluation, angles: ir.Value) -> float:
    return float(np.abs(evaluation.value(angles).astype(np.float64)).max(initial=0))
