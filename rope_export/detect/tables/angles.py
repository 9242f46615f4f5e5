"""Finds angles that half precision ruins, in the file itself or on a device that computes in fp16."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError, RunError
from rope_export.core.trial_sizes import ANGLE_PROBE
from rope_export.detect.probes import probe_step
from rope_export.detect.sites import Detection
from rope_export.detect.tables.table import narrow_angles
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow
from rope_export.onnx_files.interface.signature import Signature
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


def angle_findings(detection: Detection, fp16_device: bool) -> Iterator[Finding]:
    """Yield a finding for each tensor of angles that is too large for half precision, or is quantized.

    It is an error where the file or the device has the angles in half precision, and otherwise a warning.

    Args:
        detection: What was detected in the file.
        fp16_device: Whether the target computes in fp16, whatever types the file has.

    Raises:
        RunError: The angles could not be evaluated.
    """
    evaluator = detection.evaluator
    signature = evaluator.feeder.signature
    readers = _readers_of_angles(evaluator.flow, signature)
    [larger] = ANGLE_PROBE.of(signature.two_dimensional)
    far = evaluator.at(probe_step(signature, larger, FAR_POSITION))
    far_place = f"{far.step.size}"
    if signature.takes_positions:
        far_place += f", from position {FAR_POSITION}"

    for angles, node in readers.items():
        near = next((probe for probe in detection.probes if probe.runs(node)), None)
        if near is None:
            continue
        small = _largest(near, angles)
        try:
            large = _largest(far, angles)
            place = far_place
        except UnknownError:
            raise
        except (RunError, RequestError):  # The model ends before that size.
            large = small
            place = "a small size"

        narrow_type, narrow_node = narrow_angles([node], near) or (None, None)
        if narrow_type == "quantized" and not signature.two_dimensional and angles in evaluator.flow.varying:
            yield finding(codes.ROPE_POSITIONS, QUANTIZED, narrow_node)
            return
        grows = large > 2 * small > 0
        if not grows and large < RUINED_FROM:
            continue

        growth = ", and grows with the size" if grows else ""
        reach = f"An angle reaches {large:.0f} at {place}{growth}."
        if narrow_type not in (None, "quantized"):
            message = f"{reach} The file holds it in {narrow_type}, so it is wrong on any device."
            yield replace(finding(codes.FP16_ANGLES, message, narrow_node, KEEP_THEM_WIDE), severity="error")
        elif fp16_device:
            yield replace(finding(codes.FP16_ANGLES, reach, node), severity="error")
        else:
            message = f"{reach} That is wrong only on a device that computes in fp16."
            yield finding(codes.FP16_ANGLES, message, node)


def _readers_of_angles(flow: Flow, signature: Signature) -> dict[ir.Value, ir.Node]:
    """Return each tensor of angles that the device computes, with a Sin or Cos node that reads it."""
    readers = {}
    for node in flow.order:
        angles = node.inputs[0] if operator(node) in TRIGONOMETRY else None
        if angles is None or angles in flow.content:
            continue
        # In a graph of fixed sizes, a converter computes ahead of time whatever no input decides.
        if angles in flow.varying or not signature.static:
            readers[angles] = node
    return readers


def _largest(evaluation: Evaluation, angles: ir.Value) -> float:
    return float(np.abs(evaluation.value(angles).astype(np.float64)).max(initial=0))
