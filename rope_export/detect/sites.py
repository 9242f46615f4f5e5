"""Detects the RoPEs of a file, and the attention layers that they serve.

A site is a group of rotations that pair the same channels and turn them by the same angles.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.layouts import Layout
from rope_export.detect.attention.search import PRODUCTS, Attention, AttentionFinder, History
from rope_export.detect.probes import far_probe, probes
from rope_export.detect.rotations.patterns import Pattern, Rows
from rope_export.detect.rotations.search import Rotation, RotationFinder
from rope_export.detect.tables.fitting import Allowance
from rope_export.detect.tables.long_prompts import phasors_in_blocks
from rope_export.detect.tables.table import Fingerprints, Table, cone, storage_error
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow, downstream
from rope_export.onnx_files.functions import as_it_runs
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.roles import role_by_name
from rope_export.onnx_files.interface.signature import Role
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator
from rope_export.verdict.findings import node_name


@dataclass(eq=False)
class RopeSite:
    """Rotations that pair the same channels and turn them by the same angles: usually all of a model's."""

    pattern: Pattern
    tables: tuple[Table, ...]
    # Empty where the file returns the tables themselves.
    rotations: list[Rotation] = field(default_factory=list)

    def phasors(self, evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray | None]:
        """Return cos + i sin for the pairs' first channels, and for their second if that differs."""
        long_phasors = phasors_in_blocks(self.pattern, self.tables, evaluation)
        if long_phasors is not None:
            return long_phasors, None
        arrays = [table.array(evaluation) for table in self.tables]
        return self.pattern.phasors(arrays, evaluation.step.size.batch)

    def is_skewed(self, probes: list[Evaluation]) -> bool:
        """Tell whether a pair's two channels turn by different angles."""
        for probe in filter(self.runs_in, probes):
            first, second = self.phasors(probe)
            if second is None:
                continue
            # The tolerance is relative, so that slow pairs count too.
            tolerance = 2 * self.allowance(probe).floor(1)
            if not np.allclose(first.imag, second.imag, rtol=tolerance, atol=1e-12):
                return True
        return False

    def allowance(self, evaluation: Evaluation) -> Allowance:
        """Return the error that the storage of the tables may cause in a phasor."""
        errors = np.array([storage_error(table, evaluation) for table in self.tables])
        # A phasor has the error in both its cos and its sin.
        relative, absolute = (np.sqrt(2) * errors.max(axis=0)).tolist()
        return Allowance(relative, absolute)

    def runs_in(self, evaluation: Evaluation) -> bool:
        """Tell whether the evaluation takes the branch that holds the site."""
        return not self.rotations or evaluation.runs(self.rotations[0].node)


@dataclass
class Detection:
    """Everything that was detected in one file."""

    evaluator: PartialEvaluator
    probes: list[Evaluation]
    sites: list[RopeSite]
    # Self-attention only.
    attentions: list[Attention]
    cross_attentions: list[Attention]
    # For a file that is RoPE and nothing else: what each output went through.
    outputs: dict[str, History]
    # Nodes that may belong to a rotation and were not taken for one, each with the reason.
    left_alone: list[str]

    def layers_of(self, site: RopeSite) -> list[int]:
        """Return the layers whose q or k the site rotates."""
        rotations = set(site.rotations)
        layers = set()
        for attention in self.attentions:
            if rotations & (attention.q.rotations | attention.k.rotations):
                layers.add(attention.layer)
        return sorted(layers)


def detect_rope(model: ir.Model, feeder: Feeder) -> Detection:
    """Find the model's RoPEs and attention layers.

    This reads no weight, and changes nothing. What it finds inside functions belongs to a copy of the model.
    """
    model = as_it_runs(model)
    evaluator = PartialEvaluator(model, feeder)
    flow = evaluator.flow
    near = probes(evaluator)
    far = far_probe(evaluator)

    fingerprints = Fingerprints([*near, far])
    rotation_finder = RotationFinder(near, far, fingerprints)
    rotations = list(rotation_finder.rotations())
    look_alikes = rotation_finder.look_alikes
    sites = _grouped(rotations, fingerprints)

    attention_finder = AttentionFinder(flow, rotations, look_alikes, _presents_by_past(model, feeder))
    attentions = list(attention_finder.attentions())
    outputs = {}
    if not attentions and not _has_other_products(flow, rotations):
        content_outputs = [value for value in model.graph.outputs if value in flow.content]
        outputs = {str(value.name): attention_finder.history(value) for value in content_outputs}

    if not sites:
        sites = _returned_tables(model, near[0])
    return Detection(
        evaluator=evaluator,
        probes=near,
        sites=sites,
        attentions=[attention for attention in attentions if not attention.is_cross],
        cross_attentions=[attention for attention in attentions if attention.is_cross],
        outputs=outputs,
        left_alone=_left_alone(evaluator, sites, look_alikes),
    )


def _grouped(rotations: list[Rotation], fingerprints: Fingerprints) -> list[RopeSite]:
    """Group the rotations that have the same pattern and tables, and stand in the same graph or branch."""
    sites = dict[Hashable, RopeSite]()
    for rotation in rotations:
        pattern = replace(rotation.pattern, arrangement=None)
        key = pattern, rotation.node.graph, *map(fingerprints.of, rotation.tables)
        if key not in sites:
            sites[key] = RopeSite(rotation.pattern, rotation.tables)
        sites[key].rotations.append(rotation)
    return list(sites.values())


def _presents_by_past(model: ir.Model, feeder: Feeder) -> dict[ir.Value, ir.Value | None]:
    """Return, for each cache input, the output that continues it, or None for a state that has no tokens."""
    by_name = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    presents = {
        entry.past: by_name[entry.present]
        for entry in feeder.signature.cache
        if entry.present and entry.axis is not None
    }
    return {by_name[info.name]: presents.get(info.name) for info in feeder.signature.having(Role.PAST)}


def _has_other_products(flow: Flow, rotations: list[Rotation]) -> bool:
    """Tell whether any matrix product of the content lies outside the rotations."""
    inside = set[ir.Node]()
    for rotation in rotations:
        if rotation.region:
            inside.update(rotation.region.nodes)
    products = (node for node in flow.order if PRODUCTS.search(node.op_type))
    return any(node.outputs[0] in flow.content and node not in inside for node in products)


def _left_alone(
    evaluator: PartialEvaluator, sites: list[RopeSite], look_alikes: dict[ir.Node, str]
) -> list[str]:
    """Return a note on each look-alike, or failing that on each Sin and Cos that no site explains."""
    trigonometry = [node for node in evaluator.flow.order if operator(node) in TRIGONOMETRY]
    tables: list[Table] = []
    for site in sites:
        tables += [table for rotation in site.rotations for table in rotation.tables]
    if not tables:
        tables = [table for site in sites for table in site.tables]
    explained = set(cone(tables))

    # Only the look-alikes that have a Sin or Cos behind them are worth a note.
    results = [node.outputs[0] for node in trigonometry]
    from_angles = downstream(evaluator.model.graph, results) - evaluator.flow.content
    notes = []
    for node, reason in look_alikes.items():
        if any(not from_angles.isdisjoint(nearby.inputs) for nearby in (node, *node.predecessors())):
            notes.append(f"{node_name(node)}: {reason.rstrip('.')}")
    if notes:
        return notes
    return [f"{node_name(node)}: it does not rotate q or k" for node in trigonometry if node not in explained]


def _returned_tables(model: ir.Model, probe: Evaluation) -> list[RopeSite]:
    """Return the site of a graph that only outputs cos and sin tables, if it is such a graph."""
    by_role = {
        role_by_name(str(value.name)): value
        for value in model.graph.outputs
        if value not in probe.flow.content
    }
    if Role.COS not in by_role or Role.SIN not in by_role:
        return []
    tables = Table(by_role[Role.COS]), Table(by_role[Role.SIN])
    try:
        arrays = [table.array(probe) for table in tables]
    except RunError:
        return []

    width = arrays[0].shape[-1]
    batch = probe.step.size.batch
    rows: Rows = ("batch", "tokens") if arrays[0].ndim > 2 and len(arrays[0]) == batch else ("tokens",)
    # Equal columns show which channels the tables are meant to pair.
    for pairing in ("half", "adjacent", "half-per-axis"):
        width_multiple = 4 if pairing == "half-per-axis" else 2
        if width % width_multiple != 0:
            continue
        pattern = Pattern.of(Layout(width, width // 2, pairing), "channels", rows)
        _, second = pattern.phasors(arrays, batch)
        if second is None:
            return [RopeSite(pattern, tables)]

    # With no equal columns, each column is a pair of its own.
    return [RopeSite(Pattern.of(Layout(2 * width, width), "pairs", rows), tables)]
