"""Finds every rotation in a graph, and every look-alike: a node that resembles one, and is none."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.detect.rotations import fused
from rope_export.detect.rotations.pattern_from_terms import decode
from rope_export.detect.rotations.patterns import Pattern, Rows
from rope_export.detect.rotations.regions import VIEWS, Region, is_seed, regions_around
from rope_export.detect.rotations.terms import NotRopeError, Tracer
from rope_export.detect.tables.table import Fingerprints, Table, fused_tables, unexpanded
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.runtimes.weightless.operators import form_of

MAX_TRACED_TOKENS = 4096


class Decoded(NamedTuple):
    """The pattern and the tables of one of the regions around a seed."""

    region_index: int
    pattern: Pattern
    tables: tuple[Table, ...]


class Reading(NamedTuple):
    """A decoded region that names no value, and so holds for every seed whose regions have the same form."""

    region_index: int
    pattern: Pattern
    # These are indices into the region's `_possible_tables`.
    table_indices: tuple[int, ...]

    def rotation(self, seed: ir.Node, regions: Sequence[Region]) -> "Rotation":
        region = regions[self.region_index]
        possible = _possible_tables(region)
        return Rotation(seed, self.pattern, tuple(possible[index] for index in self.table_indices), region)


@dataclass(frozen=True, eq=False)
class Rotation:
    """One place at which a graph rotates q or k."""

    # The sum of its two terms, or the operator that holds it.
    node: ir.Node
    pattern: Pattern
    tables: tuple[Table, ...]
    # None inside an attention operator, where it serves both q and k.
    region: Region | None
    # The largest part of it in whose place one of our own rotations fits.
    core: "Rotation | None" = None

    @property
    def name(self) -> str:
        return str((self.region.y if self.region else self.node.outputs[0]).name)


class RotationFinder:
    """Finds the rotations of a graph.

    Args:
        probes: The graph at small sizes.
        far: The graph at a large size, for the branches that small ones do not take.
        fingerprints: These tell which tables are the same.
    """

    def __init__(self, probes: Sequence[Evaluation], far: Evaluation, fingerprints: Fingerprints) -> None:
        self._probes = probes
        self._far = far
        self._fingerprints = fingerprints
        self._flow = far.flow
        # The layers of a model are alike, so each form is decoded once. A string says why it is no rotation.
        self._answers: dict[Hashable, list[Reading] | str] = {}
        self.look_alikes: dict[ir.Node, str] = {}

    def rotations(self) -> Iterator[Rotation]:
        """Yield the rotations in the order of the graph, and record the look-alikes on the way."""
        taken = set[ir.Node]()
        for node in self._flow.order:
            is_attention = operator(node) == GROUP_QUERY_ATTENTION and fused.rotates_inside(node)
            if node in taken or not (is_attention or is_seed(node, self._flow)):
                continue
            try:
                rotation = self._inside(node) if is_attention else self._around(node)
            except (NotRopeError, RunError) as error:
                self.look_alikes[node] = str(error)
                continue
            if rotation.region:
                taken.update(rotation.region.nodes)
            yield rotation

    def _probes_running(self, node: ir.Node) -> list[Evaluation]:
        """Return the probes that take the branch which holds the node."""
        if running := [probe for probe in self._probes if probe.runs(node)]:
            return running
        if self._far.step.size.tokens <= MAX_TRACED_TOKENS and self._far.runs(node):
            return [self._far]
        raise NotRopeError("it stands in a branch that small inputs do not take")

    def _inside(self, node: ir.Node) -> Rotation:
        """Return the rotation that an attention operator does itself."""
        evaluation = self._probes_running(node)[0]
        tables = fused_tables(node)
        if any(value in self._flow.content for table in tables for value in table.sources):
            raise NotRopeError("its positions depend on the tokens")
        rows: Rows = ("batch", "tokens")
        return Rotation(node, Pattern.of(fused.layout_of(node, evaluation), "pairs", rows), tables, None)

    def _around(self, seed: ir.Node) -> Rotation:
        """Return the rotation whose terms the seed adds up, or raise NotRopeError."""
        regions = regions_around(seed, self._flow)
        if not regions:
            raise NotRopeError("it adds up several tensors, and a rotation reads only one")
        probes = self._probes_running(seed)
        regions = _worth_decoding(regions, probes[0])

        key = tuple(self._form(region, probes) for region in regions)
        if key not in self._answers:
            try:
                self._answers[key] = _best_readings(regions, probes)
            except NotRopeError as error:
                self._answers[key] = str(error)
        answer = self._answers[key]
        if isinstance(answer, str):
            raise NotRopeError(answer)

        whole, *cores = (reading.rotation(seed, regions) for reading in answer)
        return replace(whole, core=cores[0] if cores else None)

    def _form(self, region: Region, probes: list[Evaluation]) -> Hashable:
        """Return a key that is equal for regions with the same nodes, wiring, tables and shapes."""
        outputs = [value for node in region.nodes for value in node.outputs]
        inner_numbers = {value: number for number, value in enumerate([region.x, *outputs])}

        def operand_key(value: ir.Value | None) -> Hashable:
            if value is None:
                return None
            if value in inner_numbers:
                return inner_numbers[value]
            return self._fingerprints.of(Table(value))

        nodes = tuple((form_of(node), tuple(map(operand_key, node.inputs))) for node in region.nodes)
        return nodes, tuple(probe.shape(region.x) for probe in probes)


def _possible_tables(region: Region) -> list[Table]:
    """Return whatever may be a table of the region, in an order that is the same for regions of one form."""
    tables: list[Table] = []
    for node in region.nodes:
        if operator(node) in fused.ROTARY_OPERATORS:
            tables += fused_tables(node)
        tables += [Table(unexpanded(value)) for value in node.inputs if value]
    return tables


def _worth_decoding(regions: list[Region], probe: Evaluation) -> list[Region]:
    """Return, for each y, the regions whose x has its shape, or else the smallest.

    Of regions that differ only by views, only the smallest is kept.
    """
    by_end: dict[ir.Value, list[Region]] = {}
    for region in regions:
        by_end.setdefault(region.y, []).append(region)

    chosen: list[Region] = []
    for end, candidates in by_end.items():
        same_shape = [region for region in candidates if probe.shape(region.x) == probe.shape(end)]
        by_work: dict[int, Region] = {}
        for region in same_shape or candidates[:1]:
            working_nodes = sum(operator(node) not in VIEWS for node in region.nodes)
            by_work.setdefault(working_nodes, region)
        chosen += by_work.values()
    return chosen


def _best_readings(regions: list[Region], probes: list[Evaluation]) -> list[Reading]:
    """Return the reading that shows the most, and then the best that can be replaced, if any can."""
    ranked = _ranked(_decode_all(regions, probes[0]), regions)
    best = ranked[0]
    for probe in probes[1:]:
        _confirm(best.pattern, regions[best.region_index], probe)
    cores = [decoded for decoded in ranked if _is_core(decoded.pattern, best.pattern)]

    readings = []
    for index, pattern, tables in [best, *cores[:1]]:
        possible = _possible_tables(regions[index])
        readings.append(Reading(index, pattern, tuple(possible.index(table) for table in tables)))
    return readings


def _decode_all(regions: list[Region], probe: Evaluation) -> list[Decoded]:
    """Return the regions that are rotations. If none is, raise NotRopeError with the first one's reason."""
    tracer = Tracer(probe)
    reasons = []
    decoded = []
    for index, region in enumerate(regions):
        try:
            decoded.append(Decoded(index, *decode(tracer, region)))
        except (NotRopeError, RunError) as error:
            reasons.append(str(error))
    if not decoded:
        raise NotRopeError(reasons[0])
    return decoded


def _ranked(candidates: list[Decoded], regions: list[Region]) -> list[Decoded]:
    """Sort by how much each shows: all pairs, the channels that pass, the prefix, and any reordering."""
    innermost = candidates[0].pattern

    def merit(decoded: Decoded) -> tuple[int, ...]:
        pattern = decoded.pattern
        extent = "tokens" in pattern.rows, len(pattern.read), pattern.head_dim, pattern.has_prefix
        reordering = pattern.read != innermost.read, pattern.write != innermost.write
        node_count = len(regions[decoded.region_index].nodes)
        return *extent, *reordering, pattern.arrangement is not None, -node_count

    return sorted(candidates, key=merit, reverse=True)


def _confirm(pattern: Pattern, region: Region, probe: Evaluation) -> None:
    """Raise NotRopeError unless the region has this pattern at another probe too, or does not run there."""
    try:
        other, _ = decode(Tracer(probe), region)
    except RunError as error:
        if probe.runs(region.nodes[-1]):
            raise NotRopeError(f"it could not be read at a second size. {error}") from error
        return
    same_pairs = other.read == pattern.read and other.write == pattern.write
    same_entries = other.cos == pattern.cos and other.sin == pattern.sin
    if not (same_pairs and same_entries):
        raise NotRopeError("it pairs its channels in another way at another size")


def _is_core(part: Pattern, whole: Pattern) -> bool:
    """Tell whether a part rotates all the pairs of the whole, in a way that can be replaced."""
    return part.layout is not None and part.arrangement is not None and len(part.read) == len(whole.read)
