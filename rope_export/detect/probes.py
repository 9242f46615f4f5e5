"""Small steps at which a file's inner shapes and values are looked at."""

from contextlib import suppress
from itertools import islice

import numpy as np

from rope_export.core.errors import RequestError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.interface.signature import Signature
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator, UnknownError

# Different on every axis. The later ones are for models that need even sides, or more patches.
LENGTHS = (Size(7, batch=2), Size(11), Size(32, batch=2), Size(16))
GRIDS = (Size(15, (3, 5), 2), Size(77, (7, 11)), Size(32, (8, 4), 2), Size(24, (4, 6)), Size(384, (16, 24)))
PAST = 2
# Past the windows and thresholds of most models.
FAR_PAST, FAR_LENGTH, FAR_GRID = 2**16, Size(2**16), Size(48 * 80, (48, 80))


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
    sizes = {signature.fitted(size): size for size in (GRIDS if signature.two_dimensional else LENGTHS)}
    if signature.decodes and len(sizes) == 1:
        # With and without a past, whatever else is fixed.
        sizes = {size: size for size in LENGTHS[:2]}
    first, *others = (evaluator.at(probe_step(signature, size)) for size in sizes.values())
    last = signature.last_position
    tried = [first, *(each for each in others if last is None or each.step.size.longest_side <= last + 1)]
    return list(islice((each for each in tried if _shapes_agree(evaluator, each)), 2)) or tried[:2]


def far_probe(evaluator: PartialEvaluator) -> Evaluation:
    signature = evaluator.feeder.signature
    if signature.two_dimensional:
        return evaluator.at(Step(signature.fitted(FAR_GRID)))
    if not signature.decodes:
        return evaluator.at(Step(signature.fitted(FAR_LENGTH)))
    size = signature.fitted(LENGTHS[1])
    return evaluator.at(Step(size, past=signature.capacity - size.tokens if signature.capacity else FAR_PAST))


def _shapes_agree(evaluator: PartialEvaluator, evaluation: Evaluation) -> bool:
    try:
        for output in evaluator.model.graph.outputs:
            with suppress(UnknownError):  # This only chooses the sizes at which to look.
                evaluation.type(output)
    except (RunError, RequestError):  # the second if a user's function gives no inputs there
        return False
    return True
