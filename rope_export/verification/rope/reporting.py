"""Turns the `rope` evidence into outcomes, cases and the RoPEs that a report lists."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

from rope_export.core.sizes import Size, named_layers
from rope_export.detect.description import describe
from rope_export.detect.tables.angles import KEEP_THEM_WIDE
from rope_export.verdict import codes
from rope_export.verdict.codes import Code
from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import ALL_LAYERS, ROPE, Failed, Gap, Passed, Unknown
from rope_export.verdict.results import CaseResult, FoundRope, Subject
from rope_export.verification.differences import Difference
from rope_export.verification.rope.evidence import RopeEvidence, Use

# For each layer, which of q and k a difference is in.
Sides = dict[int, set[str]]
TABLES_ARE_INPUTS = "The file takes its cos and sin as inputs, so only the pairing of its RoPE was judged."
GAP_REASONS = {
    codes.ROPE_UNREADABLE: "it could not be read",
    codes.UNTESTED_RANGE: "not over the whole range",
}
WEIGHTS_UNSEEN = (
    "The file's weights may have been reordered or scaled to suit, and a config cannot show that. Name the "
    "model's folder with its weights; or pass --same-weights to mend it, or --ignore {code} to keep it."
)
OTHER_MODEL = "Check that this is the file's own model, and that the export kept every layer."


def rope_observations(
    evidence: RopeEvidence, subject: Subject, unmended: Collection[Code] = ()
) -> Observations:
    """Return the outcomes, cases and notes that the evidence gives.

    `unmended` are the differences that `fix` left, since only the weights could settle them.
    """
    observed = Observations(cases=list(_cases(evidence, subject)), notes=list(evidence.notes))
    coverage = _coverage(evidence, subject)
    for difference, sides in _merged_differences(evidence):
        reported = _finding(difference, sides, unmended)
        if difference.is_gap:
            observed.outcomes.append(Unknown(ROPE, GAP_REASONS[difference.code], reported))
        else:
            observed.outcomes.append(Failed(ROPE, reported, coverage, difference.excusable))

    takes_tables = any(use.tables_are_inputs for use in evidence.uses)
    if takes_tables:
        reason = "cos and sin are inputs, so only the pairing was checked"
        observed.outcomes.append(Unknown(ROPE, reason, gap=Gap.TABLES_ARE_INPUTS))
        observed.notes.append(TABLES_ARE_INPUTS)

    has_unfinished_use = any(not use.is_finished and not use.tables_are_inputs for use in evidence.uses)
    if has_unfinished_use:
        # The excuse for one site's tables being inputs must not cover another site that was left unfinished.
        if takes_tables:
            observed.outcomes.append(Unknown(ROPE, "the comparison stopped at a fault"))
    elif evidence.uses or evidence.is_shown_by_running:
        observed.outcomes.append(Passed(ROPE, coverage))

    if evidence.part:
        observed.notes.append(f"The file is one part of the model. It was taken for {evidence.part}.")
        observed.outcomes.append(Unknown(ALL_LAYERS, f"the file is {evidence.part}", gap=Gap.PART_OF_A_MODEL))
    if evidence.miscount:
        miscount = finding(codes.ROPE_LAYERS, _sentence(evidence.miscount), remedy=OTHER_MODEL)
        observed.outcomes.append(Failed(ALL_LAYERS, miscount))
    return observed


def _cases(evidence: RopeEvidence, subject: Subject) -> Iterator[CaseResult]:
    """Yield the cases of each use's sweep, or one for its pairing if it had no sweep."""
    for use in evidence.uses:
        name = f"RoPE of {place_of(use.sides)}" if use.sides else "RoPE"
        faults = [
            difference for difference in use.differences if not difference.excusable and not difference.is_gap
        ]
        if use.comparison:
            for case in use.comparison.cases:
                yield case.result(subject, name)
        elif faults:
            yield CaseResult(subject, f"{name}: pairing", "failed", reason=faults[0].text)
        elif use.tables_are_inputs:
            yield CaseResult(subject, f"{name}: pairing", "passed", reason="its tables are inputs")


def _coverage(evidence: RopeEvidence, subject: Subject) -> Coverage:
    """Return the coverage of the site that was compared least far, or else that of running the layers."""
    coverages = []
    for use in evidence.uses:
        cases = use.comparison.cases if use.comparison else []
        steps = chain.from_iterable(case.steps for case in cases)
        coverages.append(Coverage.of(subject.title, "rope", steps))
    if coverages:
        return min(coverages, key=lambda coverage: coverage.last_position)

    by_running = Coverage(subject.title, "rope")
    if evidence.is_shown_by_running:
        signature = evidence.found.evaluator.feeder.signature
        largest = signature.fitted(Size(1, (evidence.count, evidence.count))).grid
        if signature.two_dimensional and largest:
            by_running.max_height, by_running.max_width = largest
        else:
            by_running.max_position = evidence.count - 1
    return by_running


def _merged_differences(evidence: RopeEvidence) -> list[tuple[Difference, Sides]]:
    """Return each distinct difference once, with all the layers that have it."""
    merged: dict[tuple[str, str], tuple[Difference, Sides]] = {}
    for difference, sides in _located_differences(evidence):
        # The reasons that a layer cannot be read differ only in the names of its nodes.
        text = "" if difference.code is codes.ROPE_UNREADABLE else difference.text
        _, all_sides = merged.setdefault((difference.code.name, text), (difference, {}))
        for layer, names in sides.items():
            all_sides.setdefault(layer, set()).update(names)
    return list(merged.values())


def _located_differences(evidence: RopeEvidence) -> Iterator[tuple[Difference, Sides]]:
    """Yield each difference with its layers. One of a use that names no node gets its first rotation's."""
    for layer, difference in evidence.layer_differences:
        sides = {} if layer is None else {layer: {"q", "k"}}
        yield difference, sides
    for use in evidence.uses:
        rotations = use.ordered_rotations
        first_node = rotations[0].node if rotations else None
        for difference in use.differences:
            yield replace(difference, node=difference.node or first_node), use.sides


def _finding(difference: Difference, sides: Sides, unmended: Collection[Code]) -> Finding:
    text = f"{place_of(sides)}: {difference.text}." if sides else _sentence(difference.text)
    remedy = None
    if difference.code in unmended:
        remedy = WEIGHTS_UNSEEN.format(code=difference.code.name)
    elif difference.code is codes.FP16_ANGLES:
        remedy = KEEP_THEM_WIDE
    elif difference.code is codes.ROPE_PAIRING and not difference.excusable:
        remedy = f"Check that this is the file's own model. {codes.MEND_IT}"
    return finding(difference.code, text, difference.node, remedy)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def place_of(sides: Sides) -> str:
    """Name the place, such as "layers 0 to 31", with "q of" or "k of" if only one side is meant."""
    if not sides:
        return ""
    names = set[str]().union(*sides.values())
    return f"{names.pop()} of {named_layers(sides)}" if len(names) == 1 else named_layers(sides)


def found_ropes(evidence: RopeEvidence) -> Iterator[FoundRope]:
    """Yield a description of each site, beside the model's RoPE if the two were compared."""
    for site in evidence.found.sites:
        compared_uses = [use for use in evidence.uses if use.site is site and use.comparison]
        if compared_uses:
            worst_use = max(compared_uses, key=lambda use: len(use.differences))
            yield _beside_model(evidence, worst_use)
        else:
            yield describe(evidence.found, site)


def _beside_model(evidence: RopeEvidence, use: Use) -> FoundRope:
    assert use.comparison is not None
    comparison = use.comparison
    described = describe(evidence.found, use.site, comparison.range.swept)
    layers = set[int]()
    for other_use in evidence.uses:
        if other_use.site is use.site:
            layers.update(other_use.sides)
    frequencies = (comparison.expected.frequencies(1) * comparison.expected.signs).tolist()
    return replace(
        described, layers=sorted(layers), model_frequencies=frequencies, profile=comparison.profile
    )
