"""Compares every rotation of a file with the model's RoPE.

A site is a set of rotations that pair the same channels and turn them by the same angles. A use is a site
in those layers that should all have one RoPE. A gap is something that could not be compared.
"""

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
# Why a family's positions do not simply run over the grid, by the name of its driver.
OWN_ORDERS = {
    "fixed-grid": "the model counts patches from 1, and puts its class token last",
    "windows": "the model orders its patches by windows",
}
ONE_AXIS = "the file takes positions on one axis, and the model on three: time, height and width"
# An error above GROSS_ERROR in this many first positions cannot escape the probes of a layer.
FIRST_POSITIONS = 5
GROSS_ERROR = 0.1
# An axis of unknown role is tried at this length, to see whether the tables depend on it.
OTHER_AXIS_LENGTH = 3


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
    def ordered_rotations(self) -> list[Rotation]:
        """Its rotations, in the order in which the site lists them."""
        return [rotation for rotation in self.site.rotations if rotation in self.rotations]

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
        first_points = [point for point in self.comparison.profile if point.position < FIRST_POSITIONS]
        return not any(point.error > GROSS_ERROR for point in first_points)


@dataclass
class RopeEvidence:
    """All that the comparison of a file's RoPE with the model's has shown."""

    found: Detection
    # The positions in range, or the patches along a side.
    swept: int
    # The one grid of a file that does not show its own.
    fixed_grid: Size | None
    layers: dict[int, Layer] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)
    # The differences of whole layers, each with the model's number for its layer, or None for the file.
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
        """Return a layer's differences, but for gaps. None gives those of the whole file and of every use."""
        differences = [difference for index, difference in self.layer_differences if index == layer]
        for use in self.uses:
            if layer is None or layer in use.sides:
                differences += use.differences
        return [difference for difference in differences if not difference.is_gap]

    def differences(self) -> Iterator[Difference]:
        for _, difference in self.layer_differences:
            yield difference
        for use in self.uses:
            yield from use.differences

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
    """Match the file's layers with the model's, and compare each site with the RoPE that it should have.

    Args:
        found: The rotations and attention layers of the file.
        variants: The model's RoPEs, one for each type of layer.
        max_position: The last position to compare, or None for the model's own range.
        asked: The sizes that the user gave, which may say what grid the file's tables are for.

    Raises:
        RequestError: The file takes sequences and the model grids, or the other way round.
    """
    grid = _fixed_grid(found, variants[0], asked)
    signature = found.evaluator.feeder.signature
    swept = min(SweepRange.of(variant, signature, max_position).swept for variant in variants)
    evidence = RopeEvidence(found, swept, grid)

    try:
        match = match_layers(found.attentions, variants, signature)
        _require_readable(found)
    except UnreadableError as error:
        _add_file_difference(evidence, codes.ROPE_UNREADABLE, str(error))
        return evidence
    evidence.layers = match.layers
    evidence.part = match.part
    evidence.miscount = match.miscount
    if match.miscount and not match.layers:
        text = "it is not known which of the model's layers the file has"
        _add_file_difference(evidence, codes.ROPE_UNREADABLE, text)
        return evidence

    _compare_layers(evidence, variants[0])
    for site in found.sites:
        for candidates in _candidate_uses(found, site, evidence.layers, variants):
            use = _nearest_use(found, candidates)
            evidence.uses.append(use)
            _compare_use(evidence, use, max_position)

    if len(variants) > 1 and not variants[0].layers:
        evidence.notes.append(ANY_LAYER)
        _report_unused_variants(evidence, variants)
    _judge_shifts(evidence)
    if not evidence.uses and not any(evidence.differences()):
        _add_file_difference(evidence, codes.ROPE_UNREADABLE, "nothing in the file rotates")
    return evidence


def _add_file_difference(evidence: RopeEvidence, code: codes.Code, text: str) -> None:
    """Record a difference that belongs to no one layer."""
    evidence.layer_differences.append((None, Difference(code, text)))


def _compare_layers(evidence: RopeEvidence, variant: Variant) -> None:
    """Record the layers that rotate where the model does not, or the other way round."""
    for attention in evidence.found.attentions:
        layer = evidence.layers[attention.layer]
        for difference in layer_differences(attention, layer):
            evidence.layer_differences.append((layer.index, difference))

    rotates_in_cross_attention = any(
        attention.q.rotations or attention.k.rotations for attention in evidence.found.cross_attentions
    )
    if rotates_in_cross_attention and not variant.rope.two_dimensional:
        text = "the file rotates in cross-attention, where the model does not"
        _add_file_difference(evidence, codes.ROPE_LAYERS, text)


def _report_unused_variants(evidence: RopeEvidence, variants: Sequence[Variant]) -> None:
    used_types = {use.variant.layer_type for use in evidence.uses}
    if not evidence.found.attentions or not used_types:
        return
    for variant in variants:
        if variant.layer_type not in used_types:
            _add_file_difference(
                evidence, codes.ROPE_LAYERS, f"no layer has the RoPE for {variant.layer_type}"
            )


def _require_readable(detection: Detection) -> None:
    if detection.attentions or detection.outputs:
        return
    if any(site.rotations for site in detection.sites):
        raise UnreadableError("no attention was found, so it is not known what its rotations are for")
    if not detection.sites:
        raise UnreadableError("neither a rotation nor attention was found in the file")


def _fixed_grid(detection: Detection, variant: Variant, asked: Sequence[Size]) -> Size | None:
    """Return the grid of an image model's file that does not show its own, or None for any other file."""
    signature = detection.evaluator.feeder.signature
    rope = variant.rope
    if signature.two_dimensional and not rope.two_dimensional:
        raise RequestError(
            f"The file takes images, and {variant.label} is for sequences.",
            "Name the file's own model, or its --part.",
        )
    if not rope.two_dimensional:
        return None
    if signature.two_dimensional or signature.having(Role.POSITIONS, Role.COS, Role.TABLES):
        return None

    recorded = recorded_grid(detection.evaluator.model)
    asked_grids = [size.grid for size in asked if size.grid]
    grid = asked_grids[0] if asked_grids else recorded

    message = f"{variant.label} is for images, and the file takes neither an image nor a grid."
    if not signature.fixed("tokens"):
        raise RequestError(message, "Name the file's own model, or its --part.")
    if grid is None:
        raise RequestError(message, "Say which grid its tables are for, with --grid HxW.")
    return replace(signature.fitted(Size(1)), tokens=grid[0] * grid[1], grid=grid)


def _candidate_uses(
    detection: Detection, site: RopeSite, layers: dict[int, Layer], variants: Sequence[Variant]
) -> Iterable[list[Use]]:
    """Group the site's layers by the RoPEs that they may have. Return each group's uses, one for a RoPE."""
    site_rotations = set(site.rotations)
    if not detection.attentions:
        return [[Use(site, {}, variant, site_rotations) for variant in variants]]

    groups: dict[tuple[str | None, ...], list[Use]] = {}
    for attention in detection.attentions:
        layer = layers[attention.layer]
        layer_types = tuple(variant.layer_type for variant in layer.variants)
        for side, history in (("q", attention.q), ("k", attention.k)):
            rotations = site_rotations & history.rotations
            if not layer.variants or not rotations:
                continue
            if layer_types not in groups:
                groups[layer_types] = [Use(site, {}, variant) for variant in layer.variants]
            for use in groups[layer_types]:
                use.sides.setdefault(layer.index, set()).add(side)
                use.rotations |= rotations
    return groups.values()


def _compare_use(evidence: RopeEvidence, use: Use, max_position: int | None) -> None:
    """Compare a use's pairing and then its tables with the model's, and record the result in the use."""
    detection = evidence.found
    site = use.site
    variant = use.variant
    sampler = Sampler(detection.evaluator, site, detection.probes)
    pairs, difference = match_pairs(
        site.pattern,
        variant.rope,
        latent=_has_latent_attention(variant),
        is_result=not detection.attentions,
        returns_tables=not site.rotations,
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

    takes_axes = any("axes" in info.axes for info in signature.having(Role.POSITIONS))
    if variant.rope.kind == "mrope" and not takes_axes:
        # Called with token ids alone, the model too gives every axis the same positions.
        if signature.having(Role.POSITIONS) or not signature.having(Role.IDS):
            use.differences.append(Difference(codes.ROPE_POSITIONS, ONE_AXIS))
        elif TEXT_ONLY not in evidence.notes:
            evidence.notes.append(TEXT_ONLY)
        variant = _on_one_axis(variant)

    try:
        asked = SweepRange.of(variant, signature, max_position)
        expected = Expectation(variant.rope, sampler.allowance, pairs)
        use.comparison = SiteComparison(sampler, variant, expected, asked, evidence.fixed_grid)
        use.comparison.run()
    except RunError as error:
        # A fault that was found before the comparison gave up still stands.
        if use.comparison:
            use.differences += use.comparison.differences
        text = f"its tables could not be computed. {str(error).rstrip('.')}"
        use.differences.append(Difference(codes.ROPE_UNREADABLE, text))
        use.comparison = None
        return
    use.differences += use.comparison.differences
    use.differences += _gaps(detection, site, use.comparison)


def _has_latent_attention(variant: Variant) -> bool:
    family = families().get(variant.spec.get("model_type", ""))
    if family and family.latent:
        return True
    return variant.upstream is not None and variant.upstream.family.latent


def _on_one_axis(variant: Variant) -> Variant:
    """Return an M-RoPE as the plain RoPE that it is when all its axes have the same positions."""
    rope = replace(variant.rope, kind="sequence", axes=(0,) * len(variant.rope.axes))
    return replace(variant, rope=rope)


def _gaps(detection: Detection, site: RopeSite, comparison: SiteComparison) -> Iterator[Difference]:
    """Yield what a sweep that has run left uncompared."""
    if not any(case.steps or not case.was_run for case in comparison.cases):
        yield Difference(
            codes.ROPE_UNREADABLE, "its rotation is in a branch of an If that no tested input takes"
        )
    if _has_rows_on_other_axes(detection, site):
        text = "its positions change along an input axis that was not recognised as the token axis"
        yield Difference(codes.ROPE_UNREADABLE, text)
    for case in comparison.cases:
        if not case.was_run and case.label != SPARSE:
            yield Difference(codes.UNTESTED_RANGE, f"its {case.label} were not all compared: {case.reason}")


def own_order(signature: Signature, variant: Variant) -> str:
    """Return why the order of the patches is not known, or "" if it is."""
    if signature.layout_inputs is not None:
        return ""
    if any("thw" in info.name for info in signature.having(Role.GRID)):
        return "the file orders its patches by grid_thw"
    if any(info.name == "window_index" for info in signature.inputs):
        return OWN_ORDERS["windows"]
    family = families().get(variant.spec.get("model_type", ""))
    if family and signature.two_dimensional:
        return OWN_ORDERS.get(family.driver, "")
    return ""


def _has_rows_on_other_axes(detection: Detection, site: RopeSite) -> bool:
    """Tell whether the tables depend on an axis of unknown role, which the sweep keeps at length 1."""
    probe = next(filter(site.runs_in, detection.probes), None)
    if probe is None or not detection.evaluator.feeder.signature.has_other_axes:
        return False
    longer = detection.evaluator.at(replace(probe.step, other_axes=OTHER_AXIS_LENGTH))
    try:
        return site.phasors(longer)[0].shape != site.phasors(probe)[0].shape
    except ShapeError:  # The file takes no other length there.
        return False


def _nearest_use(detection: Detection, candidates: list[Use]) -> Use:
    """Return the use whose RoPE is nearest to the file's, by the frequencies of a short sequence."""
    if len(candidates) == 1:
        return candidates[0]
    sampler = Sampler(detection.evaluator, candidates[0].site, detection.probes)
    fitted = Survey(sampler, cached=False).first_fit(SHORT)
    if fitted is None:
        return candidates[0]
    file_frequencies = np.abs(fitted.frequencies)

    def distance(use: Use) -> float:
        model_frequencies = np.abs(use.variant.rope.schedule.at(1))
        if len(file_frequencies) > len(model_frequencies):
            return np.inf
        return float(np.abs(file_frequencies - model_frequencies[: len(file_frequencies)]).sum())

    return min(candidates, key=distance)


def _judge_shifts(evidence: RopeEvidence) -> None:
    """Record each use that does not count positions from 0: as a fault, or as a note if it is harmless.

    Attention sees only the distance between two positions, so one shift of them all changes nothing.
    """
    shifts = {use: use.comparison.expected.shift for use in evidence.uses if use.comparison}
    is_harmless = len(set(shifts.values())) == 1 and bool(evidence.found.attentions)
    for use, shift in shifts.items():
        if not shift:
            continue
        text = f"the file counts positions from {shift}, and the model from 0"
        note = f"{text.capitalize()}, which attention does not see."
        if not is_harmless:
            use.differences.append(Difference(codes.ROPE_POSITIONS, text))
        elif note not in evidence.notes:
            evidence.notes.append(note)
