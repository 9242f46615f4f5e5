"""Chooses the probes: evaluations of a file at small steps, which show its inner shapes and values."""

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

# A probe of one sequence has a past of this length, where the file can have one.
PAST = 2
# This lies past the windows and thresholds of most models.
FAR_PAST = 2**16


def probe_step(signature: Signature, size: Size, first_position: int = 0) -> Step:
    """Return a step of about this size that the file takes.

    Each row and each axis starts at another position, so that a table which serves only one of them shows.
    """
    if signature.needs_full_past:
        past = signature.fixed("past") or 0
    elif signature.decodes and size.batch == 1:
        past = PAST
    else:
        past = 0
    size = signature.fitted(size)

    staggered = np.indices((3, size.batch, size.tokens)).sum(axis=0)
    # Some files cut their tables to the length before they look positions up.
    positions = staggered % (past + size.tokens) + first_position
    if signature.last_position is not None:
        positions %= signature.last_position + 1
    return Step(size, positions, past)


def probes(evaluator: PartialEvaluator) -> list[Evaluation]:
    """Return up to two probes at which the file's shapes agree, the wider batch first.

    Raises:
        RunError: The file takes no inputs.
    """
    signature = evaluator.feeder.signature
    # Of the sizes that the file's fixed axes make alike, only one is kept.
    by_fitted_size = {signature.fitted(size): size for size in SHAPE_PROBES.of(signature.two_dimensional)}
    sizes = list(by_fitted_size.values())
    if signature.decodes and len(sizes) == 1:
        # These give a probe with a past and one without, whatever else is fixed.
        sizes = list(SHAPE_PROBES.lengths[:2])

    first, *others = (evaluator.at(probe_step(signature, size)) for size in sizes)
    if signature.last_position is not None:
        others = [probe for probe in others if probe.step.size.longest_side <= signature.last_position + 1]
    candidates = [first, *others]
    agreeing = (probe for probe in candidates if shapes_agree(evaluator, probe))
    return list(islice(agreeing, 2)) or candidates[:2]


def far_probe(evaluator: PartialEvaluator) -> Evaluation:
    """Return a probe at a large size or after a long past, which may take branches that small ones do not."""
    signature = evaluator.feeder.signature
    if signature.two_dimensional or not signature.decodes:
        [far] = FAR_SHAPE_PROBE.of(signature.two_dimensional)
        return evaluator.at(Step(signature.fitted(far)))
    size = signature.fitted(SHAPE_PROBES.lengths[1])
    past = signature.capacity - size.tokens if signature.capacity else FAR_PAST
    return evaluator.at(Step(size, past=past))


def shapes_agree(evaluator: PartialEvaluator, evaluation: Evaluation) -> bool:
    try:
        for output in evaluator.model.graph.outputs:
            with suppress(UnknownError):  # This only chooses the sizes at which to look.
                evaluation.type(output)
    except (RunError, RequestError):  # A RequestError means that a user's function gives no inputs there.
        return False
    return True


def probe_that_runs(node: ir.Node, probes: Sequence[Evaluation]) -> Evaluation:
    """Return the first probe that takes the branch which holds the node, or else the first of all."""
    return next((probe for probe in probes if probe.runs(node)), probes[0])
