"""Shows that each patch comes to the place in the sequence that its cos and sin were compared for."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core.scenarios import Step
from rope_export.detect.patch_tracking import patches_at
from rope_export.detect.sites import Detection
from rope_export.onnx_files.interface.patch_layout import SEVERAL_WINDOWS
from rope_export.onnx_files.interface.signature import CONTENT, Role, Signature, TensorInfo
from rope_export.verdict import codes
from rope_export.verification.differences import Difference
from rope_export.verification.rope.evidence import RopeEvidence

NOT_FOLLOWED = "The order in which the patches reach attention could not be followed. Only outputs show it."


def with_patch_order(evidence: RopeEvidence) -> RopeEvidence:
    """Return the evidence with what the patches' order adds. A file that takes no patches gets nothing."""
    found = evidence.found
    feeder = found.evaluator.feeder
    signature = feeder.signature
    images = [info for info in signature.having(*CONTENT) if not info.says_where]
    is_row_by_row = signature.merge == 1 and bool(signature.having(Role.PIXELS))
    # Tables that differ may be for another order, so they are judged first.
    if len(images) != 1 or not (feeder.layouts or is_row_by_row) or any(evidence.differences()):
        return evidence

    step = Step(evidence.fixed_grid or signature.fitted(SEVERAL_WINDOWS))
    labels = _labels(images[0], feeder.shape(images[0].name, step), signature, step)
    expected = feeder.layouts.at(step).order if feeder.layouts else np.arange(step.size.tokens)
    [source] = (value for value in found.evaluator.model.graph.inputs if value.name == images[0].name)
    evaluation = found.evaluator.at(step)
    rotated = _first_rotated(found)
    actual = patches_at(rotated, source, labels, evaluation)
    orders = [order for order in actual.values() if len(order) == len(expected)]
    if not orders:
        return replace(evidence, notes=[*evidence.notes, NOT_FOLLOWED])
    texts = [_misplacement("attention gets patch", orders[0], expected, step)]

    if signature.merge > 1:
        # The model puts its merged patches back into the order of the image, whatever its windows were.
        block = signature.merge**2
        blocks = np.arange(len(expected) // block)
        outputs = patches_at(found.evaluator.model.graph.outputs, source, labels // block, evaluation)
        for output, order in outputs.items():
            if len(order) == len(blocks) == evaluation.shape(output)[-2]:
                texts.append(_misplacement(f"{output.name} has merged patch", order, blocks, step))
    differences = [(None, Difference(codes.ROPE_POSITIONS, text)) for text in texts if text]
    return replace(evidence, layer_differences=[*evidence.layer_differences, *differences])


def _labels(info: TensorInfo, shape: tuple[int, ...], signature: Signature, step: Step) -> np.ndarray:
    """Return the number of the patch that each element of the input belongs to."""
    indices = np.indices(shape, np.int32, sparse=True)
    if info.role != Role.PIXELS:
        return indices[info.axes.index("tokens")]
    assert step.size.grid is not None
    rows, columns = (indices[info.axes.index(axis)] // signature.patch_size for axis in ("height", "width"))
    return rows * step.size.grid[1] + columns


def _first_rotated(found: Detection) -> list[ir.Value]:
    """Return what the first rotation takes, if there is one."""
    rotations = [rotation for site in found.sites for rotation in site.rotations]
    rotations.sort(key=lambda rotation: found.evaluator.flow.order[rotation.node])
    inputs = (rotation.region.x if rotation.region else rotation.node.inputs[0] for rotation in rotations[:1])
    return list(filter(None, inputs))


def _misplacement(subject: str, actual: np.ndarray, expected: np.ndarray, step: Step) -> str:
    """Describe the first patch that is out of place, or return "" if none is."""
    places = np.flatnonzero(actual != expected)
    if not len(places):
        return ""
    return f"at {step.size}, {subject} {actual[places[0]]} in the place of {expected[places[0]]}"
