"""Sets every rotation of a file beside the model's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rope_export.core.errors import RequestError, RunError
from rope_export.core.sizes import Size
from rope_export.detect.rotations.search import Rotation
from rope_export.detect.sites import Detection, RopeSite
from rope_export.detect.tables.sampling import Sampler
from rope_export.detect.tables.survey import SHORT, Survey
from rope_export.onnx_files.interface.signature import Role, Signature
from rope_export.onnx_files.metadata import recorded_grid
from rope_export.runtimes.weightless.shapes import ShapeError
from rope_export.sources.families import families
from rope_export.sources.variant import Variant
from rope_export.verdict import codes
from rope_export.verification.differences import Difference
from rope_export.verification.file_range import SweepRange
from rope_export.verification.rope.expectation import Expectation
from rope_export.verification.rope.layers import (
    Layer,
    UnreadableError,
    layer_differences,
    match_layers,
)
from rope_export.verification.rope.pairing import match_pairs
from rope_export.verification.rope.sweep import SiteComparison
from rope_export.verification.scenarios.tables import SPARSE

ANY_LAYER = "The source does not say which layers have which RoPE, so each was held to the nearest."
TEXT_ONLY = "The file takes token ids and no positions, so it serves for text alone."
# By the driver of a family whose positions do not simply run over the grid.
OWN_ORDERS = {
    "fixed-grid": "the model counts patches from 1, and puts its class token last",
    "windows": "the model orders its patches by windows",
}
ONE_AXIS = "the file takes positions on one axis, and the model on three: time, height and width"
FIRST_POSITIONS = 5
GROSS_ERROR = 0.1


@dataclass(eq=False)
class Use:
    """A site in those layers that should all have one RoPE."""

    site: RopeSite
    # The model's number for each layer, and which of q and k the site rotates there.
    sides: dict[int, set[str]]
    variant: Variant
    rotations: set[Rotation] = field(default_factory=set)
    differences: list[Difference] = field(default_factory=list)
    comparison: SiteComparison | None = None
    tables_are_inputs: bool = False

    @property
    def is_finished(self) -> bool:
        """Whether its tables were compared over the whole range."""
        return self.comparison is not None and self.comparison.is_finished

    @property
    def is_judged(self) -> bool:
        """Whether the sweep has the last word on its tables. If not, its layers are run at every position.

        A gross error at the start of the first step cannot escape the probes. Where they find none, the
        rotation was misread, as when it is spelt in two steps.
        """
        if self.comparison is None or any(difference.is_gap for difference in self.differences):
            return self.tables_are_inputs and all(difference.excusable for difference in self.differences)
        if self.is_finished or sum(len(case.steps) for case in self.comparison.cases) > 1:
            return True
        first = (point for point in self.comparison.profile if point.position < FIRST_POSITIONS)
        return not any(point.error > GROSS_ERROR for point in first)


@dataclass
class RopeEvidence:
    found: Detection
    # The positions in range, or the patches along a side. And the one grid of a file that does not show it.
    swept: int
    fixed_grid: Size | None
    layers: dict[int, Layer] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)
    # Those of whole layers, each with the model's number for its layer.
    layer_differences: list[tuple[int | None, Difference]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What `match_layers` says of a file that has other layers than the model.
    part: str = ""
    miscount: str = ""
    # Whether running the layers showed the rotation at every position that no table was compared at.
    is_shown_by_running: bool = False

    @property
    def count(self) -> int:
        """The positions in range that the file's tables have."""
        last = self.last_position
        return self.swept if last is None else min(self.swept, last + 1)

    def faults_in(self, layer: int | None) -> list[Difference]:
        own = [difference for index, difference in self.layer_differences if index == layer]
        own += [
            difference
            for use in self.uses
            if layer is None or layer in use.sides
            for difference in use.differences
        ]
        return [difference for difference in own if not difference.is_gap]

    def differences(self) -> Iterator[Difference]:
        yield from (difference for _, difference in self.layer_differences)
        yield from (difference for use in self.uses for difference in use.differences)

    @property
    def is_complete(self) -> bool:
        """Whether every rotation was read, and compared as far as the range or a fault."""
        has_gap = any(difference.is_gap for difference in self.differences())
        return not has_gap and not any(use.tables_are_inputs for use in self.uses)

    @property
    def last_position(self) -> int | None:
        """Where the tables end, if that is inside the range."""
        ends = [use.comparison.end for use in self.uses if use.comparison and use.comparison.end]
        return min(ends) - 1 if ends else None


def compare_rope(
    found: Detection, variants: Sequence[Variant], max_position: int | None, asked: Sequence[Size] = ()
) -> RopeEvidence:
    """Raises RequestError if the file takes sequences and the model grids, or the other way round."""
    grid = _fixed_grid(found, variants[0], asked)
    signature = found.evaluator.feeder.signature
    evidence = RopeEvidence(
        found, min(SweepRange.of(each, signature, max_position).swept for each in variants), grid
    )
    try:
        match = match_layers(found.attentions, variants, signature)
        _require_readable(found)
    except UnreadableError as error:
        evidence.layer_differences.append((None, Difference(codes.ROPE_UNREADABLE, str(error))))
        return evidence
    layers = evidence.layers = match.layers
    evidence.part = match.part
    evidence.miscount = match.miscount
    if match.miscount and not layers:
        text = "it is not known which of the model's layers the file has"
        evidence.layer_differences.append((None, Difference(codes.ROPE_UNREADABLE, text)))
        return evidence
    for attention in found.attentions:
        layer = layers[attention.layer]
        evidence.layer_differences += [
            (layer.index, difference) for difference in layer_differences(attention, layer)
        ]
    if (
        any(each.q.rotations or each.k.rotations for each in found.cross_attentions)
        and not variants[0].rope.two_dimensional
    ):
        text = "the file rotates in cross-attention, where the model does not"
        evidence.layer_differences.append((None, Difference(codes.ROPE_LAYERS, text)))
    for site in found.sites:
        for uses in _uses(found, site, layers, variants):
            evidence.uses.append(use := _nearest(found, uses))
            _compare(found, use, max_position, grid, evidence.notes)
    if len(variants) > 1 and not variants[0].layers:
        evidence.notes.append(ANY_LAYER)
        used = {use.variant.layer_type for use in evidence.uses}
        for variant in (
            each for each in variants if each.layer_type not in used and found.attentions and used
        ):
            text = f"no layer has the RoPE for {variant.layer_type}"
            evidence.layer_differences.append((None, Difference(codes.ROPE_LAYERS, text)))
    _judge_shifts(evidence)
    if not evidence.uses and not any(evidence.differences()):
        evidence.layer_differences.append(
            (None, Difference(codes.ROPE_UNREADABLE, "nothing in the file rotates"))
        )
    return evidence


def _require_readable(found: Detection) -> None:
    if not found.attentions and not found.outputs and any(site.rotations for site in found.sites):
        raise UnreadableError("no attention was found, so it is not known what its rotations are for")
    if not found.attentions and not found.outputs and not found.sites:
        raise UnreadableError("neither a rotation nor attention was found in the file")


def _fixed_grid(found: Detection, variant: Variant, asked: Sequence[Size]) -> Size | None:
    """That of a file which does not show its own."""
    signature = found.evaluator.feeder.signature
    rope = variant.rope
    if signature.two_dimensional and not rope.two_dimensional:
        raise RequestError(
            f"The file takes images, and {variant.label} is for sequences.",
            "Name the file's own model, or its --part.",
        )
    if (
        not rope.two_dimensional
        or signature.two_dimensional
        or signature.having(Role.POSITIONS, Role.COS, Role.TABLES)
    ):
        return None
    grid = next((size.grid for size in asked if size.grid), recorded_grid(found.evaluator.model))
    if grid is None or not signature.fixed("tokens"):
        remedy = (
            "Say which grid its tables are for, with --grid HxW."
            if signature.fixed("tokens")
            else "Name the file's own model, or its --part."
        )
        raise RequestError(
            f"{variant.label} is for images, and the file takes neither an image nor a grid.", remedy
        )
    return replace(signature.fitted(Size(1)), tokens=grid[0] * grid[1], grid=grid)


def _uses(
    found: Detection, site: RopeSite, layers: dict[int, Layer], variants: Sequence[Variant]
) -> Iterable[list[Use]]:
    """For each group of layers, a use for each RoPE that they may have."""
    own = set(site.rotations)
    if not found.attentions:
        return [[Use(site, {}, variant, own) for variant in variants]]
    groups: dict[tuple[str | None, ...], list[Use]] = {}
    for attention in found.attentions:
        layer = layers[attention.layer]
        for side, history in (("q", attention.q), ("k", attention.k)):
            if layer.variants and (rotations := own & history.rotations):
                key = tuple(variant.layer_type for variant in layer.variants)
                for use in groups.setdefault(key, [Use(site, {}, variant) for variant in layer.variants]):
                    use.sides.setdefault(layer.index, set()).add(side)
                    use.rotations |= rotations
    return groups.values()


def _compare(
    found: Detection, use: Use, max_position: int | None, grid: Size | None, notes: list[str]
) -> None:
    site = use.site
    variant = use.variant
    sampler = Sampler(found.evaluator, use.site, found.probes)
    family = families().get(variant.spec.get("model_type", ""))
    latent = bool(family and family.latent) or (
        variant.upstream is not None and variant.upstream.family.latent
    )
    pairs, difference = match_pairs(
        site.pattern, variant.rope, latent, not found.attentions, not site.rotations
    )
    if difference:
        use.differences.append(difference)
    if sampler.tables_are_inputs:
        use.tables_are_inputs = True
        return
    if pairs is None:
        return
    signature = sampler.signature
    if reason := own_order(signature, variant):
        use.differences.append(Difference(codes.ROPE_UNREADABLE, reason))
        return
    if variant.rope.kind == "mrope" and not any(
        "axes" in info.axes for info in signature.having(Role.POSITIONS)
    ):
        # Called with token ids alone, the model too gives every axis the same positions.
        if signature.having(Role.POSITIONS) or not signature.having(Role.IDS):
            use.differences.append(Difference(codes.ROPE_POSITIONS, ONE_AXIS))
        elif TEXT_ONLY not in notes:
            notes.append(TEXT_ONLY)
        variant = replace(
            variant, rope=replace(variant.rope, kind="sequence", axes=(0,) * len(variant.rope.axes))
        )
    try:
        asked = SweepRange.of(variant, signature, max_position)
        use.comparison = SiteComparison(
            sampler, variant, Expectation(variant.rope, sampler.allowance, pairs), asked, grid
        )
        use.comparison.run()
        use.differences += use.comparison.differences
    except RunError as error:
        # A fault that was found before the comparison gave up still stands.
        if use.comparison:
            use.differences += use.comparison.differences
        use.differences.append(
            Difference(codes.ROPE_UNREADABLE, f"its tables could not be computed. {str(error).rstrip('.')}")
        )
        use.comparison = None
        return
    if not any(case.steps or case.status == "not_run" for case in use.comparison.cases):
        use.differences.append(Difference(codes.ROPE_UNREADABLE, "it is in a branch that no step took"))
    if _has_rows_on_other_axes(found, site):
        text = "its positions follow an axis that was not taken for the tokens'"
        use.differences.append(Difference(codes.ROPE_UNREADABLE, text))
    for case in (each for each in use.comparison.cases if each.status == "not_run" and each.label != SPARSE):
        use.differences.append(
            Difference(codes.UNTESTED_RANGE, f"its {case.label} were not all compared: {case.reason}")
        )


def own_order(signature: Signature, variant: Variant) -> str:
    """Return why the positions do not simply run over the grid, or "" if they do."""
    if any("thw" in info.name for info in signature.having(Role.GRID)):
        return "the file orders its patches by grid_thw"
    if any(info.name == "window_index" for info in signature.inputs):
        return OWN_ORDERS["windows"]
    family = families().get(variant.spec.get("model_type", ""))
    return OWN_ORDERS.get(family.driver, "") if family and signature.two_dimensional else ""


def _has_rows_on_other_axes(found: Detection, site: RopeSite) -> bool:
    """The sweep keeps an axis of unknown role at length 1, so the tables must not depend on it."""
    probe = next(filter(site.runs_in, found.probes), None)
    if probe is None or not found.evaluator.feeder.signature.has_other_axes:
        return False
    longer = found.evaluator.at(replace(probe.step, other_axes=3))
    try:
        return site.phasors(longer)[0].shape != site.phasors(probe)[0].shape
    except ShapeError:  # The file takes no other length there.
        return False


def _nearest(found: Detection, uses: list[Use]) -> Use:
    """By the frequencies of a short sequence."""
    own = (
        Survey(Sampler(found.evaluator, uses[0].site, found.probes), cached=False).first_fit(SHORT)
        if uses[1:]
        else None
    )

    def distance(use: Use) -> float:
        wanted = use.variant.rope.schedule.at(1)
        if own is None or len(own.frequencies) > len(wanted):
            return np.inf
        return float(np.abs(np.abs(own.frequencies) - np.abs(wanted[: len(own.frequencies)])).sum())

    return min(uses, key=distance)


def _judge_shifts(evidence: RopeEvidence) -> None:
    """Attention sees only the distance between two positions, so one shift of them all changes nothing."""
    shifts = {use: use.comparison.expected.shift for use in evidence.uses if use.comparison}
    for use, shift in shifts.items():
        text = f"the file counts positions from {shift}, and the model from 0"
        if shift and (len(set(shifts.values())) > 1 or not evidence.found.attentions):
            use.differences.append(Difference(codes.ROPE_POSITIONS, text))
        elif shift and (note := f"{text.capitalize()}, which attention does not see.") not in evidence.notes:
            evidence.notes.append(note)
