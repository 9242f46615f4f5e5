"""Angles that a device which computes in fp16 would ruin."""

from collections.abc import Iterator

import numpy as np

from rope_export.core import codes
from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError, RunError
from rope_export.core.findings import Finding, finding
from rope_export.core.sizes import Size
from rope_export.detect.probes import probe_step
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.cutting import watch

# From here on, one rounding to fp16 moves an angle by more than 0.015.
RUINED_FROM = 32
FAR_POSITION = 100
LARGER = {False: Size(48), True: Size(384, (16, 24))}


def angle_findings(source: OpenModel, feeder: Feeder, feeds: Arrays) -> Iterator[Finding]:
    """`feeds` are small inputs on which the file runs."""
    signature = feeder.signature
    flow = Flow(source.model, signature)
    nodes = {
        angles: node
        for node in source.model.graph
        if operator(node) in TRIGONOMETRY and (angles := node.inputs[0]) and angles not in flow.content
        # In a graph of fixed sizes, a converter computes ahead of time whatever no input decides.
        if angles in flow.varying or not signature.static
    }
    if not nodes:
        return
    step = probe_step(feeder, LARGER[signature.two_dimensional], FAR_POSITION)
    where = f"{step.size}, from position {FAR_POSITION}" if signature.takes_positions else str(step.size)
    try:
        (near, _), (far, _) = watch(source, [feeds, feeder.feeds(step)], nodes)
    except (RunError, RequestError):  # the model ends before that size
        [(near, _)] = watch(source, [feeds], nodes)
        far, where = near, "a small size"
    for angles, node in nodes.items():
        small, large = (float(np.abs(seen[angles].astype(np.float64)).max(initial=0)) for seen in (near, far))
        if large > 2 * small > 0:
            yield finding(
                codes.FP16_ANGLES, f"An angle reaches {large:.0f} at {where}, and grows with the size.", node
            )
        elif large >= RUINED_FROM:
            yield finding(codes.FP16_ANGLES, f"An angle reaches {large:.0f} at {where}.", node)
