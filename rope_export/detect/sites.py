"""The RoPEs of a file: its rotations, grouped by what they do, with the layers that they serve."""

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
from rope_export.detect.tables.table import Fingerprints, Table, cone, storage_error
from rope_export.onnx_files.dataflow import TRIGONOMETRY, downstream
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
        arrays = [table.array(evaluation) for table in self.tables]
        return self.pattern.phasors(arrays, evaluation.step.size.batch)

    def is_skewed(self, probes: list[Evaluation]) -> bool:
        """Whether a pair's two channels turn by different angles. Relative, so that slow pairs count too."""
        return any(
            second is not None
            and not np.allclose(first.imag, second.imag, 2 * self.allowance(probe).floor(1), 1e-12)
            for probe in filter(self.runs_in, probes)
            for first, second in [self.phasors(probe)]
        )

    def allowance(self, evaluation: Evaluation) -> Allowance:
        errors = np.array([storage_error(table, evaluation) for table in self.tables])
        return Allowance(*(np.sqrt(2) * errors.max(axis=0)).tolist())

    def runs_in(self, evaluation: Evaluation) -> bool:
        return not self.rotations or evaluation.runs(self.rotations[0].node)


@dataclass
class Detection:
    evaluator: PartialEvaluator
    probes: list[Evaluation]
    sites: list[RopeSite]
    # Self-attention only.
    attentions: list[Attention]
    cross_attentions: list[Attention]
    # For a file that is RoPE and nothing else: what each output went through.
    outputs: dict[str, History]
    left_alone: list[str]

    def layers_of(self, site: RopeSite) -> list[int]:
        own = set(site.rotations)
        return sorted(
            {
                attention.layer
                for attention in self.attentions
                if own & (attention.q.rotations | attention.k.rotations)
            }
        )


def detect_rope(model: ir.Model, feeder: Feeder) -> Detection:
    """Reads no weight, and changes nothing. What it finds inside functions belongs to a copy of the model."""
    model = as_it_runs(model)
    evaluator = PartialEvaluator(model, feeder)
    flow = evaluator.flow
    near = probes(evaluator)
    far = far_probe(evaluator)
    fingerprints = Fingerprints([*near, far])
    finder = RotationFinder(near, far, fingerprints)
    rotations = list(finder.rotations())
    sites = dict[Hashable, RopeSite]()
    for rotation in rotations:
        key = (
            replace(rotation.pattern, arrangement=None),
            rotation.node.graph,
            *map(fingerprints.of, rotation.tables),
        )
        sites.setdefault(key, RopeSite(rotation.pattern, rotation.tables)).rotations.append(rotation)
    named = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    presents = {
        entry.past: named[entry.present]
        for entry in feeder.signature.cache
        if entry.present and entry.axis is not None
    }
    pasts = {named[info.name]: presents.get(info.name) for info in feeder.signature.having(Role.PAST)}
    layers = AttentionFinder(flow, rotations, finder.look_alikes, pasts)
    attentions = list(layers.attentions())
    inside = {node for each in rotations if each.region for node in each.region.nodes}
    is_bare = not attentions and not any(
        PRODUCTS.search(node.op_type) and node.outputs[0] in flow.content and node not in inside
        for node in flow.order
    )
    outputs = {str(v.name): layers.history(v) for v in model.graph.outputs if is_bare and v in flow.content}
    found = list(sites.values()) or _returned_tables(model, near[0])
    return Detection(
        evaluator,
        near,
        found,
        [attention for attention in attentions if not attention.is_cross],
        [attention for attention in attentions if attention.is_cross],
        outputs,
        _left_alone(evaluator, found, finder.look_alikes),
    )


def _left_alone(
    evaluator: PartialEvaluator, sites: list[RopeSite], look_alikes: dict[ir.Node, str]
) -> list[str]:
    """Of the look-alikes, only those that have a Sin or Cos behind them are worth telling."""
    trigonometry = [node for node in evaluator.flow.order if operator(node) in TRIGONOMETRY]
    tables = [table for site in sites for rotation in site.rotations for table in rotation.tables]
    explained = set(cone(tables or [table for site in sites for table in site.tables]))
    from_angles = (
        downstream(evaluator.model.graph, (node.outputs[0] for node in trigonometry)) - evaluator.flow.content
    )
    told = [
        f"{node_name(node)}: {reason.rstrip('.')}"
        for node, reason in look_alikes.items()
        if any(value in from_angles for each in (node, *node.predecessors()) for value in each.inputs)
    ]
    return told or [
        f"{node_name(node)}: it does not rotate q or k" for node in trigonometry if node not in explained
    ]


def _returned_tables(model: ir.Model, probe: Evaluation) -> list[RopeSite]:
    """A graph of tables alone. Equal columns show which channels they are meant to pair."""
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
    for pairing in ("half", "adjacent", "half-per-axis"):
        if width % (4 if pairing == "half-per-axis" else 2) == 0:
            pattern = Pattern.of(Layout(width, width // 2, pairing), "channels", rows)
            if pattern.phasors(arrays, batch)[1] is None:
                return [RopeSite(pattern, tables)]
    return [RopeSite(Pattern.of(Layout(2 * width, width), "pairs", rows), tables)]
