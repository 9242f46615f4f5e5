"""Turns the differences between a file's RoPE and the model's into the repairs that mend them."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_ir as ir

from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.core.schedules import Fixed, Switched, frozen
from rope_export.core.sizes import named_layers
from rope_export.detect.attention.search import Attention
from rope_export.detect.description import describe
from rope_export.detect.tables.quantizers import angle_nodes, joins_8_bit_lookups
from rope_export.detect.tables.sampling import Sampler
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.rewrite.rotations.mending import Repair
from rope_export.sources.variant import Variant
from rope_export.verdict import codes
from rope_export.verdict.codes import Code
from rope_export.verification.differences import Difference
from rope_export.verification.file_range import SweepRange
from rope_export.verification.rope.evidence import RopeEvidence, Use
from rope_export.verification.rope.reporting import place_of


def repairs_for(evidence: RopeEvidence, max_position: int | None, kept: Collection[Code]) -> Iterator[Repair]:
    """Yield the repairs of wrong rotations, and then of layers that should or should not rotate.

    Args:
        evidence: The comparison of the file with the model.
        max_position: The last position that new tables must have, or None for the model's own range.
        kept: The codes of the differences that the file's weights make up for.
    """
    for use in evidence.uses:
        if repair := _use_repair(evidence, use, max_position, kept):
            yield repair
    if evidence.layers:
        for attention in evidence.found.attentions:
            if repair := _layer_repair(evidence, attention, max_position):
                yield repair


def _use_repair(
    evidence: RopeEvidence, use: Use, max_position: int | None, kept: Collection[Code]
) -> Repair | None:
    """Return the repair of a use's rotations, or None if they need none."""
    faults = [
        difference
        for difference in use.differences
        if not difference.is_gap and not _is_kept(difference, kept)
    ]
    if not use.differences and joins_8_bit_lookups(use.site.tables):
        faults = [Difference(codes.ROPE_FREQUENCIES, "its lookup tables were rounded to 8 bits")]
    if not faults or not use.rotations:
        return None

    detection = evidence.found
    fault_codes = {difference.code for difference in faults}
    rope = _repaired_rope(use, kept)
    is_shifted = use.comparison is not None and use.comparison.expected.shift != 0
    return Repair(
        where=place_of(use.sides) or "the file",
        fault=faults[0].text.partition("; they first differ")[0],
        rotations=use.ordered_rotations,
        rope=rope,
        count=_table_length(evidence, use.variant, max_position),
        obstacle=_obstacle(Sampler(detection.evaluator, use.site, detection.probes)),
        keeps_tables=fault_codes == {codes.ROPE_PAIRING} and _has_plain_tables(use),
        keeps_positions=codes.ROPE_POSITIONS not in fault_codes and not is_shifted,
    )


def _layer_repair(evidence: RopeEvidence, attention: Attention, max_position: int | None) -> Repair | None:
    """Return the repair that takes a layer's rotations out or adds those that it lacks, if one is needed."""
    layer = evidence.layers[attention.layer]
    rotations = attention.q.rotations | attention.k.rotations
    where = named_layers([layer.index])
    if not evidence.faults_in(layer.index):
        return None
    if rotations and not layer.variants:
        return Repair(where, "it rotated where the model does not", list(rotations), None)
    if len(layer.variants) != 1 or attention.q.doubt or attention.k.doubt:
        return None

    [variant] = layer.variants
    repair = Repair(
        where, "it did not rotate", [], variant.rope, _table_length(evidence, variant, max_position)
    )
    if not rotations and operator(attention.node) == GROUP_QUERY_ATTENTION:
        return replace(repair, attentions=[attention.node])

    unrotated: list[ir.Value] = []
    if not attention.q.rotations:
        unrotated += attention.queries
    if not attention.k.rotations:
        unrotated += attention.keys
    return replace(repair, operands=unrotated) if unrotated else None


def lookups_for(evidence: RopeEvidence, max_position: int | None) -> Iterator[Repair]:
    """Yield a repair that gives lookup tables to each longrope that is right, and that computes its angles.

    Fixed frequencies are left out, since they need no comparison with a model.
    """
    for use in evidence.uses:
        is_right = _has_plain_tables(use) and not use.differences
        if is_right and isinstance(use.variant.rope.schedule, Switched) and angle_nodes(use.site.tables):
            count = _table_length(evidence, use.variant, max_position)
            where = place_of(use.sides) or "the file"
            yield Repair(where, "", use.ordered_rotations, _repaired_rope(use, kept=()), count)


def weights_may_explain(evidence: RopeEvidence) -> set[Code]:
    """Return the codes of the differences that reordered or scaled weights could make up for."""
    explainable = set[Code]()
    for use in evidence.uses:
        excusable = {difference.code for difference in use.differences if difference.excusable}
        all_codes = {difference.code for difference in use.differences}
        # A file that drops the model's scaling altogether has not moved the amplitude elsewhere.
        may_drop_scaling = codes.ROPE_AMPLITUDE in excusable and codes.ROPE_FREQUENCIES in all_codes
        if may_drop_scaling and describe(evidence.found, use.site).theta:
            excusable.remove(codes.ROPE_AMPLITUDE)
        explainable |= excusable
    return explainable


def _is_kept(difference: Difference, kept: Collection[Code]) -> bool:
    return difference.excusable and difference.code in kept


def _has_plain_tables(use: Use) -> bool:
    """Tell whether a use's tables were compared, and are the model's just as they stand."""
    return use.comparison is not None and use.comparison.is_plain


def _table_length(evidence: RopeEvidence, variant: Variant, max_position: int | None) -> int:
    """Return how many positions new tables must have."""
    return SweepRange.of(variant, evidence.found.evaluator.feeder.signature, max_position).swept


def _obstacle(sampler: Sampler) -> str:
    """Return why the site cannot be mended, or "" if it can."""
    if sampler.tables_are_inputs:
        return "cos and sin are inputs, so the code that calls the file must compute them differently"
    return "it rotates the whole cache at each step" if sampler.rotates_past else ""


def _repaired_rope(use: Use, kept: Collection[Code]) -> Rope:
    """Return the RoPE that a use should get: the model's, but for the differences that are kept."""
    rope = use.variant.rope

    # The file's own order of channels stays where it is right, since q and k must agree on it.
    file_layout = _file_layout(use)
    is_mispaired = any(
        difference.code is codes.ROPE_PAIRING and not _is_kept(difference, kept)
        for difference in use.differences
    )
    if file_layout and file_layout.pairs == rope.layout.pairs and not is_mispaired:
        rope = replace(rope, layout=replace(rope.layout, pairing=file_layout.pairing))
    if use.comparison is None:
        return rope

    expected = use.comparison.expected
    has_all_pairs = len(expected.pairs) == rope.layout.pairs
    if codes.ROPE_PAIRING in kept and isinstance(rope.schedule, Fixed) and has_all_pairs:
        schedule = replace(rope.schedule, frequencies=frozen(expected.frequencies(1)))
        rope = replace(rope, schedule=schedule, axes=tuple(expected.axes.tolist()))
    if expected.file_amplitude and codes.ROPE_AMPLITUDE in kept:
        rope = replace(rope, amplitude=expected.file_amplitude)
    return rope


def _file_layout(use: Use) -> Layout | None:
    """Return the layout of a rotation's core if one has a core, or else that of the site."""
    for rotation in use.rotations:
        if rotation.core:
            return rotation.core.pattern.layout
    return use.site.pattern.layout
