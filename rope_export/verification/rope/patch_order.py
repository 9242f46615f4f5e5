"""Shows that each patch comes to the place in the sequence that its cos and sin were compared for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.scenarios import Step
from rope_export.detect.patch_tracking import MIXED, NO_PATCH, patches_at
from rope_export.detect.sites import Detection
from rope_export.onnx_files.interface.patch_layout import SEVERAL_WINDOWS
from rope_export.onnx_files.interface.signature import CONTENT, Role, TensorInfo
from rope_export.verdict import codes
from rope_export.verification.differences import Difference
from rope_export.verification.rope.evidence import RopeEvidence

NOT_FOLLOWED = "the patches could not be followed from the input to attention, so their order is not known"
LABEL_NAMES = {NO_PATCH: "a token that is no patch", MIXED: "a mix of several patches"}


def with_patch_order(evidence: RopeEvidence) -> RopeEvidence:
    """Return the evidence with what the patches' order adds.

    That is known for an image, whose patches go row by row, and for a tower with a layout. Any other file
    is given its tokens and their positions by the caller, who answers for the order.
    """
    feeder = evidence.found.evaluator.feeder
    signature = feeder.signature
    images = [info for info in signature.having(*CONTENT) if not info.says_where]
    takes_an_image = signature.merge == 1 and bool(signature.having(Role.PIXELS))
    if len(images) != 1 or not evidence.found.attentions or not (feeder.layouts or takes_an_image):
        return evidence
    # Tables that differ may be for another order, so they are judged first.
    if any(evidence.differences()):
        return evidence

    step = Step(evidence.fixed_grid or signature.fitted(SEVERAL_WINDOWS))
    patches = _Patches(evidence.found, images[0], step)
    differences = [(None, difference) for difference in (*patches.at_attention(), *patches.at_the_outputs())]
    return replace(evidence, layer_differences=[*evidence.layer_differences, *differences])


@dataclass(frozen=True)
class _Patches:
    """The patches of a file's input at one size."""

    found: Detection
    image: TensorInfo
    step: Step

    def at_attention(self) -> Iterator[Difference]:
        layouts = self.found.evaluator.feeder.layouts
        expected = layouts.at(self.step).order if layouts else np.arange(self.step.size.tokens)
        for tokens in self._followed_to([self._first_rotated()], block=1).values():
            # Any tokens before the patches are the prefix, which the tables were shown to pass over.
            if len(tokens) >= len(expected):
                yield from self._misplaced("attention gets", tokens[-len(expected) :], expected)
                return
        yield Difference(codes.ROPE_UNREADABLE, NOT_FOLLOWED)

    def at_the_outputs(self) -> Iterator[Difference]:
        """A tower puts its merged patches back into the order of the image, whatever its windows were."""
        evaluator = self.found.evaluator
        block = evaluator.feeder.signature.merge**2
        if block == 1:
            return
        expected = np.arange(self.step.size.tokens // block)
        for output, tokens in self._followed_to(list(evaluator.model.graph.outputs), block).items():
            if len(tokens) == len(expected) == evaluator.at(self.step).shape(output)[-2]:
                yield from self._misplaced(f"{output.name} has merged", tokens, expected)

    def _followed_to(self, targets: list[ir.Value], block: int) -> dict[ir.Value, np.ndarray]:
        """Return for each target which patch each token is, counted in blocks of so many patches."""
        evaluator = self.found.evaluator
        [source] = (value for value in evaluator.model.graph.inputs if value.name == self.image.name)
        return patches_at(targets, source, self._labels() // block, evaluator.at(self.step))

    def _labels(self) -> np.ndarray:
        """Return the number of the patch that each element of the input belongs to."""
        feeder = self.found.evaluator.feeder
        shape = feeder.shape(self.image.name, self.step)
        indices = dict(zip(self.image.axes, np.indices(shape, np.int32, sparse=True), strict=True))
        if self.image.role != Role.PIXELS:
            return indices["tokens"]
        assert self.step.size.grid is not None
        rows, columns = (indices[axis] // feeder.signature.patch_size for axis in ("height", "width"))
        return rows * self.step.size.grid[1] + columns

    def _first_rotated(self) -> ir.Value:
        """Return what the first rotation takes, or else the first attention layer's q."""
        rotations = [rotation for site in self.found.sites for rotation in site.rotations if rotation.region]
        if not rotations:
            return self.found.attentions[0].queries[0]
        first = min(rotations, key=lambda rotation: self.found.evaluator.flow.order[rotation.node])
        assert first.region is not None
        return first.region.x

    def _misplaced(self, subject: str, actual: np.ndarray, expected: np.ndarray) -> Iterator[Difference]:
        for place in np.flatnonzero(actual != expected)[:1]:
            token = LABEL_NAMES.get(actual[place], f"patch {actual[place]}")
            text = f"at {self.step.size}, {subject} {token} in the place of {expected[place]}"
            yield Difference(codes.ROPE_POSITIONS, text)
