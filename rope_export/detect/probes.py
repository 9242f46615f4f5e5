"""Small steps at which a file's inner shapes and values are looked at."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.core.trial_sizes import FAR_SHAPE_PROBE, SHAPE_PROBES
from rope_export.onnx_files.interface.signature import Signature
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator, UnknownError

PAST = 2
# This lies past the windows and thresholds of most models.
FAR_PAST = 2**16


def probe_step(signature: Signature, size: Size, first_position: int = 0) -> Step:
    """Each row and each axis starts elsewhere, so that a table which serves only one of them shows."""
    past = PAST if signature.decodes and size.batch == 1 else 0
    past = signature.fixed("past") or 0 if signature.needs_full_past else past
    size = signature.fitted(size)
    # Some files cut their tables to the length before they look positions up.
    positions = np.indices((3, size.batch, size.tokens)).sum(axis=0) % (past + size.tokens) + first_position
    if signature.last_position is not None:
        positions %= signature.last_position + 1
    return Step(size, positions, past)


def probes(evaluator: PartialEvaluator) -> list[Evaluation]:
    """Two at which the file's shapes agree, the wider batch first. Raises RunError if it takes no inputs."""
    signature = evaluator.feeder.signature
    sizes = {signature.fitted(size): size for size in SHAPE_PROBES.of(signature.two_dimensional)}
    if signature.decodes and len(sizes) == 1:
        # With and without a past, whatever else is fixed.
        sizes = {size: size for size in SHAPE_PROBES.lengths[:2]}
    first, *others = (evaluator.at(probe_step(signature, size)) for size in sizes.values())
    last = signature.last_position
    tried = [first, *(probe for probe in others if last is None or probe.step.size.longest_side <= last + 1)]
    return list(islice((probe for probe in tried if _shapes_agree(evaluator, probe)), 2)) or tried[:2]


def far_probe(evaluator: PartialEvaluator) -> Evaluation:
    signature = evaluator.feeder.signature
    if signature.two_dimensional or not signature.decodes:
        [far] = FAR_SHAPE_PROBE.of(signature.two_dimensional)
        return evaluator.at(Step(signature.fitted(far)))
    size = signature.fitted(SHAPE_PROBES.lengths[1])
    return evaluator.at(Step(size, past=signature.capacity - size.tokens if signature.capacity else FAR_PAST))


def _shapes_agree(evaluator: PartialEvaluator, evaluation: Evaluation) -> bool:
    try:
        for output in evaluator.model.graph.outputs:
            with suppress(UnknownError):  # This only chooses the sizes at which to look.
                evaluation.type(output)
    except (RunError, RequestError):  # the second if a user's function gives no inputs there
        return False
    return True


def probe_that_runs(node: ir.Node, probes: Sequence[Evaluation]) -> Evaluation:
    """Return the first probe that takes the branch which holds the node, or else the first of all."""
    return next((probe for probe in probes if probe.runs(node)), probes[0])
