"""Every rotation in a model, and every look-alike with the reason that it is none."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError
from rope_export.core.findings import node_name
from rope_export.core.results import FoundRope
from rope_export.detect.frequencies import Schedule, read_schedule, table_cone
from rope_export.detect.regions import Region, candidates
from rope_export.detect.rotation import NotRopeError, Rotation, read_rotation
from rope_export.onnx_files.dataflow import TRIGONOMETRY, Flow, downstream, upstream, value_inputs
from rope_export.onnx_files.feeding import Feeder, Probe
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.cutting import Values, watch


@dataclass
class Site:
    """The regions that rotate alike and read the same tables: usually q and k of every layer."""

    rotation: Rotation
    regions: list[Region]
    schedule: Schedule | None


@dataclass
class Survey:
    sites: list[Site] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)
    # The model's inputs in each run, and the inner values and shapes that it gave.
    runs: list[Arrays] = field(default_factory=list)
    sightings: list[tuple[Values, Values]] = field(default_factory=list)


def probe_runs(feeder: Feeder) -> list[Arrays]:
    """Two sizes that differ on every axis, with more than one token where the file allows."""
    sizes = feeder.sizes()
    sizes = [size for size in sizes if size.tokens > 1] or sizes
    pair = dict.fromkeys([next((size for size in sizes if size.batch == 1), sizes[0]), sizes[0]])
    return [feeder.feeds(Probe(size, 3 + seed), seed) for seed, size in enumerate(pair)]


def survey(source: OpenModel, runs: list[Arrays]) -> Survey:
    graph, flow = source.model.graph, Flow(source.model)
    waves = [node for node in graph if node.op_type in TRIGONOMETRY]
    from_waves = downstream(graph, (node.outputs[0] for node in waves)) - flow.content
    seeds, found = list(candidates(graph, flow)), Survey(runs=runs)
    regions = [region for _, around in seeds for region in around]
    if regions:
        operands = {value: None for region in regions for value in region.operands}
        cone = table_cone(tuple({table: None for region in regions for table in region.tables}))
        ends = [value for region in regions for value in (region.x, region.y)]
        found.sightings = watch(source, runs, [*operands, *cone], ends)
    taken: set[ir.Node] = set()
    sites: dict[tuple, Site] = {}
    for seed, around in seeds:
        if seed in taken:
            continue
        try:
            region, rotation = _first_rotation(source, around, found.sightings)
        except NotRopeError as error:
            if around or not from_waves.isdisjoint(_factors(seed)):
                found.left_alone.append(f"{node_name(seed)}: {error}")
            continue
        taken |= region.nodes
        key = rotation, tuple(_batch_and_tokens(rotation, shapes[region.x]) for _, shapes in found.sightings)
        if key not in sites:
            sites[key] = Site(rotation, [], read_schedule(source, rotation, [v for v, _ in found.sightings]))
        sites[key].regions.append(region)
    found.sites = list(sites.values())
    explained = set(upstream([t for region in regions for t in region.tables], inputs_of=value_inputs))
    found.left_alone += [
        f"{node_name(node)}: its result turns no q or k" for node in waves if node not in explained
    ]
    return found


def _factors(seed: ir.Node) -> Iterator[ir.Value | None]:
    return (factor for node in seed.predecessors() for factor in node.inputs)


def _batch_and_tokens(rotation: Rotation, shape: np.ndarray) -> tuple[int, ...]:
    return tuple(1 if axis is None else int(shape[axis]) for axis in rotation.axes[::2])


def _first_rotation(
    source: OpenModel, regions: list[Region], sightings: list[tuple[Values, Values]]
) -> tuple[Region, Rotation]:
    reason = "it adds up different tensors"
    for region in regions:
        if any(not np.array_equal(shapes[region.x], shapes[region.y]) for _, shapes in sightings):
            continue
        try:
            if reader := region.outside_reader():
                raise NotRopeError(f"its intermediate value {reader}")
            return region, read_rotation(source, region, sightings)
        except (NotRopeError, RunError) as error:
            reason = str(error)
    raise NotRopeError(reason)


def describe(site: Site) -> FoundRope:
    layout, rope = site.rotation.layout, site.schedule.rope if site.schedule else None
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
    speeds = np.unique(np.abs(frequencies[frequencies != 0]))
    steps = np.diff(np.log(speeds))
    return float(f"{np.exp(steps.mean() * len(speeds)):.5g}") if steps.size and np.ptp(steps) < 1e-4 else None
