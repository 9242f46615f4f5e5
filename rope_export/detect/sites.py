"""Every rotation in a model, and every look-alike with the reason that it is none."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError
from rope_export.core.findings import node_name
from rope_export.core.results import FoundRope
from rope_export.detect.frequencies import FittedRope, fit_rope, table_cone
from rope_export.detect.regions import Region, candidates
from rope_export.detect.rotation import NotRopeError, RotationPattern, read_rotation
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow, downstream, upstream, value_inputs
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.reading import OpenModel
from rope_export.onnx_files.signature import Signature
from rope_export.runtimes.cutting import Values, watch


@dataclass
class RopeSite:
    """The regions that rotate alike and read the same tables: usually q and k of every layer."""

    rotation: RotationPattern
    regions: list[Region]
    fitted: FittedRope | None


@dataclass
class Detection:
    sites: list[RopeSite] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)
    # The model's inputs in each run, and the inner values and shapes that it gave.
    feeds: list[Arrays] = field(default_factory=list)
    probes: list[tuple[Values, Values]] = field(default_factory=list)


def detect_rope(source: OpenModel, signature: Signature, feeds: list[Arrays]) -> Detection:
    graph, flow = source.model.graph, Flow(source.model, signature)
    sin_cos_nodes = [node for node in graph if operator(node) in TRIGONOMETRY]
    from_angles = downstream(graph, (node.outputs[0] for node in sin_cos_nodes)) - flow.content
    seeds, found = list(candidates(graph, flow)), Detection(feeds=feeds)
    regions = [region for _, around in seeds for region in around]
    if regions:
        operands = {value: None for region in regions for value in region.operands}
        cone = table_cone(tuple({table: None for region in regions for table in region.tables}))
        ends = [value for region in regions for value in (region.x, region.y)]
        found.probes = watch(source, feeds, [*operands, *cone], ends)
    taken: set[ir.Node] = set()
    sites: dict[tuple, RopeSite] = {}
    for seed, around in seeds:
        if seed in taken:
            continue
        try:
            region, rotation = _first_rotation(source, around, found.probes)
        except NotRopeError as error:
            if around or not from_angles.isdisjoint(_factors(seed)):
                found.left_alone.append(f"{node_name(seed)}: {error}")
            continue
        taken |= region.nodes
        key = rotation, tuple(_batch_and_tokens(rotation, shapes[region.x]) for _, shapes in found.probes)
        if key not in sites:
            sites[key] = RopeSite(rotation, [], fit_rope(source, rotation, [v for v, _ in found.probes]))
        sites[key].regions.append(region)
    found.sites = list(sites.values())
    explained = set(upstream([t for region in regions for t in region.tables], inputs_of=value_inputs))
    found.left_alone += [
        f"{node_name(node)}: it does not rotate q or k" for node in sin_cos_nodes if node not in explained
    ]
    return found


def _factors(seed: ir.Node) -> Iterator[ir.Value | None]:
    return (factor for node in seed.predecessors() for factor in node.inputs)


def _batch_and_tokens(rotation: RotationPattern, shape: np.ndarray) -> tuple[int, ...]:
    return tuple(1 if axis is None else int(shape[axis]) for axis in rotation.axes[::2])


def _first_rotation(
    source: OpenModel, regions: list[Region], probes: list[tuple[Values, Values]]
) -> tuple[Region, RotationPattern]:
    reason = "it adds up different tensors"
    for region in regions:
        if any(not np.array_equal(shapes[region.x], shapes[region.y]) for _, shapes in probes):
            continue
        try:
            if reader := region.outside_reader():
                raise NotRopeError(f"its intermediate value {reader}")
            return region, read_rotation(source, region, probes)
        except (NotRopeError, RunError) as error:
            reason = str(error)
    raise NotRopeError(reason)


def describe(site: RopeSite) -> FoundRope:
    layout, rope = site.rotation.layout, site.fitted.rope if site.fitted else None
    frequencies = rope.schedule.at(1) if rope else None
    return FoundRope(
        outputs=[str(region.y.name) for region in site.regions],
        pairing=layout.pairing,
        head_dim=layout.head_dim,
        rotated_channels=layout.width,
        prefix_tokens=site.rotation.has_prefix,
        axes=list(rope.axes) if rope else None,
        frequencies=None if frequencies is None else frequencies.tolist(),
        amplitude=rope.amplitude if rope else None,
        theta=None if frequencies is None else _theta(frequencies),
    )


def _theta(frequencies: np.ndarray) -> float | None:
    """The base, if the distinct frequencies form a geometric ladder."""
    distinct = np.unique(np.abs(frequencies[frequencies != 0]))
    steps = np.diff(np.log(distinct))
    return (
        float(f"{np.exp(steps.mean() * len(distinct)):.5g}") if steps.size and np.ptp(steps) < 1e-4 else None
    )
