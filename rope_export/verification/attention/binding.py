"""Which of the model's columns and small weights each of a cut's stands for.

An exporter may pack or split the projections. It keeps the order of the columns within q, k and v.

Say that the model's q_proj, k_proj and v_proj have 8, 4 and 4 columns, which are 0 to 15 of the probes.
A file with one projection of 16 gets them all in order. One with a projection for each head of 4 gets 0 to 3,
4 to 7, and so on. Where several bindings fit, a short run shows which is the file's.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, product

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import NotRunError
from rope_export.core.layer_probes import OTHER, K, LayerShape, Q, Roles, SmallWeight, V
from rope_export.core.layouts import Layout
from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.rotations import fused
from rope_export.detect.rotations.regions import VIEWS
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.weightless.evaluator import Evaluation

ORDER = (Q, K, V, OTHER)
MAX_WEIGHT_CHOICES = 8
# These may give a weight the shape or the type of the tokens.
RESHAPE_WEIGHTS = ("Expand", "Tile", "Reshape", "CastLike")
PACKED_BIAS = ("com.microsoft:MultiHeadAttention", 3)
SPLITS = ("Split", "Slice", *VIEWS)
# These take numbers that are neither learned nor per channel.
NO_WEIGHTS = ("QuantizeLinear", "DequantizeLinear", "MatMul", "Einsum", "Gather", "Slice", "Where")


@dataclass(frozen=True, eq=False)
class Binding:
    # For each of the cut's sources, its columns among the model's.
    columns: Sequence[np.ndarray]
    weights: Mapping[Slot, SmallWeight]
    # The projections' biases, where they are added after a split or inside an operator. They get zeros.
    biases: Sequence[Slot] = ()


def possible_weights(cut: Cut, probe: Evaluation, rotating: Collection[ir.Node]) -> list[Slot]:
    """Return the uses of float vectors in the cut, apart from those in the rotations that were recognised."""
    slots = []
    for (node, index), value in cut.constants.items():
        own = fused.SLOTS.get(operator(node))
        if node in rotating or node.op_type in NO_WEIGHTS or (own and index in (own.cos, own.sin)):
            continue
        # What is computed from the positions is a table or a mask.
        if node.outputs[0] not in cut.flow.content and node.op_type not in RESHAPE_WEIGHTS:
            continue
        kind = probe.type(value)
        if ir.DataType(kind.dtype).is_floating_point() and kind.size > 1:
            slots.append((node, index))
    return slots


def bindings(cut: Cut, shape: LayerShape, probe: Evaluation, slots: Sequence[Slot]) -> list[Binding]:
    """Return the ways to set the cut beside the model's layer, the likeliest first.

    Raises:
        NotRunError: There is none.
    """
    widths = [probe.shape(projection.result)[projection.channel_axis] for projection in cut.sources]
    roles = [cut.roles_of(projection) for projection in cut.sources]
    biases = late_biases(cut, probe, slots)
    others = {slot: cut.roles_at(slot) for slot in slots if slot not in biases}
    layouts = [_as_the_model_packs(widths, roles, shape), _by_role(widths, roles, shape)]
    readings = [(layouts, others)]
    if cut.attentions[0].products:
        # The scores may be computed transposed, with k as the first operand.
        transposed = _by_role(widths, list(map(_exchanged, roles)), shape)
        readings.append(([transposed], {slot: _exchanged(own) for slot, own in others.items()}))
    found = {}
    for own_layouts, slot_roles in readings:
        choices = list(islice(_weight_choices(cut, shape, probe, slot_roles), MAX_WEIGHT_CHOICES)) or [{}]
        for weights, columns in product(choices, filter(None, own_layouts)):
            key = np.concatenate(columns).tobytes(), tuple(weights.items())
            found[key] = Binding(columns, weights, biases)
    if not found or len(cut.expansions) != len(shape.expansions):
        own = _listed(zip(roles, widths, strict=True))
        wanted = _listed((projection.roles, projection.width) for projection in shape.projections)
        raise NotRunError(f"its projections ({own}) could not be matched with the model's ({wanted})")
    return list(found.values())


def _exchanged(roles: Roles) -> Roles:
    return frozenset({Q: K, K: Q}.get(role, role) for role in roles)


def late_biases(cut: Cut, probe: Evaluation, slots: Sequence[Slot]) -> list[Slot]:
    """Return the vectors that are added to a projection's result, with only splits and views in between."""

    def is_bias(slot: Slot) -> bool:
        node, index = slot
        shape = probe.shape(cut.constants[slot])
        if (operator(node), index) != PACKED_BIAS and operator(node) != "Add":
            return False
        operand = node.inputs[1 - index if operator(node) == "Add" else 0]
        way = cut.behind([operand] if operand else [])
        steps = (each for each in way if each.outputs[0] in cut.flow.content)
        is_projected = operand in cut.flow.content and all(operator(step) in SPLITS for step in steps)
        return is_projected and math.prod(shape) == shape[-1]

    return list(filter(is_bias, slots))


def _listed(projections: Iterable[tuple[Roles, int]]) -> str:
    names = (("".join(role for role in ORDER if role in roles), width) for roles, width in projections)
    return ", ".join(f"{name} of {width}" for name, width in names) or "none"


def _as_the_model_packs(widths: list[int], roles: list[Roles], shape: LayerShape) -> list[np.ndarray]:
    """Each source is one of the model's projections, whole. A split may blur its roles, but not lose one."""
    free = list(shape.projections)
    layout = []
    for width, own in zip(widths, roles, strict=True):
        match = next(
            (projection for projection in free if projection.width == width and projection.roles <= own), None
        )
        if match is None:
            return []
        free.remove(match)
        layout.append(np.arange(shape.width)[match.span])
    return [] if free else layout


def _by_role(widths: list[int], roles: list[Roles], shape: LayerShape) -> list[np.ndarray]:
    """Each source takes the next columns of its role. A packed one has q, then k, then v."""
    free = {role: shape.columns(role) for role in ORDER}
    layout = []
    for width, own in zip(widths, roles, strict=True):
        parts = [np.empty(0, int)]
        for role in (each for each in ORDER if each in own or each == OTHER):
            taken = free[role][: width - sum(map(len, parts))]
            free = {name: columns[~np.isin(columns, taken)] for name, columns in free.items()}
            parts.append(taken)
        layout.append(np.concatenate(parts))
    is_complete = [len(array) for array in layout] == widths and not any(map(len, free.values()))
    return layout if is_complete else []


def _weight_choices(
    cut: Cut, shape: LayerShape, probe: Evaluation, slots: Mapping[Slot, Roles]
) -> Iterator[dict[Slot, SmallWeight]]:
    """Weights of one role and size are taken in order. The file may have further constants among them."""
    groups: dict[tuple[str, int], list[SmallWeight]] = {}
    for weight in shape.weights:
        for role in sorted(weight.roles):
            groups.setdefault((role, math.prod(weight.shape)), []).append(weight)
    options = []
    for (role, size), weights in groups.items():
        sized = [slot for slot in slots if probe.type(cut.constants[slot]).size == size]
        own = [each for each in sized if role in slots[each]]
        # A constant that serves q and k alike is more likely a table than a weight of either.
        own = [each for each in own if slots[each] <= weights[0].roles] or own
        chosen = combinations(own, min(len(own), len(weights)))
        options.append(
            [dict(zip(each, weights, strict=False)) for each in islice(chosen, MAX_WEIGHT_CHOICES)]
        )
    for choice in product(*options):
        merged = {slot: weight for each in choice for slot, weight in each.items()}
        # One use of a constant cannot stand for two weights.
        if all(merged[slot] is weight for each in choice for slot, weight in each.items()):
            # Each branch of an If may read the same weight.
            by_use = {(cut.constants[slot], slots[slot]): weight for slot, weight in merged.items()}
            inner = (slot for slot in slots if slot[0].graph in cut.flow.owners)
            uses = {slot: (cut.constants[slot], slots[slot]) for slot in inner}
            yield {slot: by_use[use] for slot, use in uses.items() if use in by_use} | merged


def paired_otherwise(binding: Binding, shape: LayerShape, layout: Layout) -> Binding | None:
    """Reorder the channels of q and k as weights are that were made for the other usual pairing."""
    if layout.head_dim != shape.head_dim or shape.weights:
        return None
    other = replace(layout, pairing="adjacent" if layout.pairing == "half" else "half")
    channels = np.arange(layout.head_dim)
    channels[np.concatenate(other.read)] = np.concatenate(layout.read)
    moved = np.arange(shape.width)
    for role in (Q, K):
        moved[shape.columns(role)] = shape.columns(role).reshape(-1, layout.head_dim)[:, channels].ravel()
    return replace(binding, columns=[moved[column] for column in binding.columns])
