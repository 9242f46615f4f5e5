"""Angles that a device which computes in fp16 would ruin."""

from collections.abc import Iterator

import numpy as np

from rope_export.core import codes
from rope_export.core.findings import Finding, finding
from rope_export.core.sizes import Size
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow
from rope_export.onnx_files.feeding import Feeder, Probe
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.cutting import watch

# From here on, one rounding to fp16 moves an angle by more than 0.015.
RUINED_FROM = 32
FAR = 100


def angle_findings(source: OpenModel, feeder: Feeder, sizes: list[Size]) -> Iterator[Finding]:
    """`sizes` are ascending ones at which the file runs."""
    flow = Flow(source.model)
    waves = {
        node.inputs[0]: node
        for node in source.model.graph
        # In a graph of fixed sizes, a converter computes ahead of time whatever no input decides.
        if node.op_type in TRIGONOMETRY
        and node.inputs[0]
        and (node.inputs[0] in flow.varying or not feeder.static)
    }
    sizes = [size for size in sizes if size.tokens > 1] or sizes
    if not waves or not sizes:
        return
    probes = (
        Probe(sizes[0]),
        Probe(sizes[-1], FAR if feeder.takes_positions and feeder.reaches(Probe(sizes[-1], FAR)) else 0),
    )
    (near, _), (far, _) = watch(source, [feeder.feeds(probe) for probe in probes], waves)
    for angles, node in waves.items():
        small, large = (float(np.abs(seen[angles].astype(np.float64)).max(initial=0)) for seen in (near, far))
        if angles not in flow.content and (large >= RUINED_FROM or large > 2 * small > 0):
            growth = " and grows with the size" * (large > 2 * small)
            yield finding(codes.FP16_ANGLES, f"An angle reaches {large:.0f} at {probes[1]}{growth}.", node)
