"""Decides which of a file's rotations are rebuilt for a target, and which of them get lookup tables.

A rotation's core is the part of it that can be replaced. A site is the rotations that share their tables.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.float64 import phasors_of
from rope_export.core.targets import Target
from rope_export.detect.rotations.fused import ONNX_ROTARY
from rope_export.detect.rotations.search import Rotation
from rope_export.detect.sites import Detection, RopeSite
from rope_export.detect.tables.inner_positions import InnerPositions, find_inner_positions
from rope_export.detect.tables.table import cone
from rope_export.onnx_files.dataflow import TRIGONOMETRY
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.operator_groups import QUANTIZERS
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.rotations.replacing import Place
from rope_export.rules.target import target_findings
from rope_export.verdict.findings import node_name

# What the rows of a table may stand for, if its rotations are to be rebuilt.
REBUILT_ROWS = ((), ("batch",), ("tokens",), ("batch", "tokens"))


@dataclass(frozen=True)
class LookupPositions:
    """The file's whole-number positions, from which new tables are to be looked up."""

    inner: InnerPositions
    # `[axes, batch, rows]`, at the first probe.
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Group:
    """Rotations that read the very same tables, and what is to become of them."""

    site: RopeSite
    places: list[Place]
    target: Target
    # None keeps the file's own tables.
    positions: LookupPositions | None
    # The cos + i sin that the rebuilt rotations must give at each probe.
    phasors: list[np.ndarray]


class Planner:
    """Plans for the graph as it is now. `left_alone` gathers the reasons for what cannot be rebuilt."""

    def __init__(self, workspace: Workspace, target: Target, detection: Detection) -> None:
        self._model = workspace.file.model
        self._target = target
        self._detection = detection
        self._wants_lookups = target.wants_lookups or workspace.quantized_angles
        # The names of the nodes that the target does not take.
        self._faulty = {fault.node for fault in target_findings(self._model, target)}
        self.left_alone = list(detection.left_alone)

    def groups(self) -> list[Group]:
        groups = [self._plan(site) for site in self._sites_of_cores()]
        return [group for group in groups if group is not None]

    def _sites_of_cores(self) -> list[RopeSite]:
        """Return the cores that can be rebuilt, gathered by their pattern and their tables."""
        sites: dict[Hashable, RopeSite] = {}
        for rotation in rotations_of(self._detection):
            if _is_final(rotation):
                continue
            if reason := _obstacle(rotation, self._model):
                if self._is_wanted(rotation):
                    self.left_alone.append(f"{node_name(rotation.node)}: {reason}")
            elif core := rotation.core:
                key = replace(core.pattern, arrangement=None), core.tables
                site = sites.setdefault(key, RopeSite(core.pattern, core.tables))
                site.rotations.append(core)
        return list(sites.values())

    def _is_wanted(self, rotation: Rotation) -> bool:
        """Tell whether the target has any reason to rebuild the rotation."""
        return self._is_faulty(rotation) or self._needs_fusing(rotation) or self._needs_lookups(rotation)

    def _is_faulty(self, rotation: Rotation) -> bool:
        if rotation.region is None:
            return False
        return any(node_name(node) in self._faulty for node in rotation.region.nodes)

    def _needs_fusing(self, rotation: Rotation) -> bool:
        return self._target.fused and operator(rotation.node) != ONNX_ROTARY

    def _needs_lookups(self, rotation: Rotation) -> bool:
        return self._wants_lookups and any(operator(node) in TRIGONOMETRY for node in cone(rotation.tables))

    def _plan(self, site: RopeSite) -> Group | None:
        first = site.rotations[0]
        probes = self._detection.probes
        if not any(map(self._is_wanted, site.rotations)):
            return None
        if site.is_skewed(probes):
            self.left_alone.append(f"{first.name}: the two channels of a pair rotate by different angles")
            return None

        phasors = [site.phasors(probe)[0] for probe in probes]
        positions = None
        inner = self._positions_to_look_up(site)
        if inner:
            row_counts = [phasor.shape[1] for phasor in phasors]
            phasors = [
                phasors_of(inner.rope, inner.angles(probe, rows))
                for probe, rows in zip(probes, row_counts, strict=True)
            ]
            shape = inner.coordinates(probes[0], row_counts[0]).shape
            positions = LookupPositions(inner, shape, probes[0].value(inner.value).dtype)

        if positions or self._needs_fusing(first):
            cores = site.rotations
        else:
            cores = [core for core in site.rotations if self._is_faulty(core)]
        if not cores:
            return None
        places = [Place.of(core, probes) for core in cores]
        return Group(site, places, self._target_for(first), positions, phasors)

    def _positions_to_look_up(self, site: RopeSite) -> InnerPositions | None:
        """Return the positions behind the site's tables, if lookups are both needed and possible."""
        first = site.rotations[0]
        if not self._needs_lookups(first):
            return None
        inner = find_inner_positions(self._detection, site)
        if inner and inner.integer:
            return inner
        if not (inner and self._target.computes_angles):
            self.left_alone.append(
                f"{first.name}: its Sin and Cos stay, since they do not come from whole positions and "
                "fixed frequencies. `rope-export backbone` can export the model up to its threshold"
            )
        return None

    def _target_for(self, rotation: Rotation) -> Target:
        """Return the target at the file's opset. A fused rotation stays fused if the target takes that."""
        target = self._target
        is_fused = operator(rotation.node) == ONNX_ROTARY
        stays_fused = is_fused and target.has(ONNX_ROTARY) and not target.max_opset
        return replace(target, fused=target.fused or stays_fused, opset=self._model.opset_imports[""])


def rotations_of(detection: Detection) -> Iterator[Rotation]:
    for site in detection.sites:
        yield from site.rotations


def _is_final(rotation: Rotation) -> bool:
    """Tell whether it is as fused as it can be: onnxruntime's own operator, or one that looks its rows up."""
    return rotation.region is None or any(table.lookup for table in rotation.tables)


def _obstacle(rotation: Rotation, model: ir.Model) -> str | None:
    """Return why the rotation cannot be rebuilt, or None if it can."""
    core = rotation.core
    if core is None or core.region is None or any(form.order for form in core.pattern.forms):
        return "rope-export cannot rebuild this order of channels or axes"
    if core.pattern.rows not in REBUILT_ROWS:
        return "rope-export cannot rebuild tables with these axes"
    if any(operator(node) in QUANTIZERS for node in core.region.nodes):
        return "it is quantized"
    if rotation.node.graph is not model.graph:
        return "it stands inside a subgraph"
    if reader := core.region.outside_reader():
        return f"its intermediate value {reader}"
    return None
