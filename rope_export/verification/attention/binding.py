"""Lists the bindings of a cut. A binding says which of the model's columns and small weights are the cut's.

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

ROLE_ORDER = (Q, K, V, OTHER)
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


def possible_weights(cut: Cut, probe: Evaluation, rotation_nodes: Collection[ir.Node]) -> list[Slot]:
    """Return the uses of float vectors in the cut, apart from those in the rotations that were recognised."""
    slots = []
    for (node, index), value in cut.constants.items():
        fused_inputs = fused.SLOTS.get(operator(node))
        is_fused_table = fused_inputs and index in (fused_inputs.cos, fused_inputs.sin)
        if node in rotation_nodes or node.op_type in NO_WEIGHTS or is_fused_table:
            continue
        # What is computed from the positions is a table or a mask.
        if node.outputs[0] not in cut.flow.content and node.op_type not in RESHAPE_WEIGHTS:
            continue
        value_type = probe.type(value)
        if ir.DataType(value_type.dtype).is_floating_point() and value_type.size > 1:
            slots.append((node, index))
    return slots


def bindings(cut: Cut, shape: LayerShape, probe: Evaluation, slots: Sequence[Slot]) -> list[Binding]:
    """Return the ways to set the cut beside the model's layer, the likeliest first.

    Args:
        cut: The file's layer.
        shape: The model's layer.
        probe: A small step at which the cut runs.
        slots: The cut's `possible_weights`.

    Raises:
        NotRunError: There is none.
    """
    widths = [probe.shape(projection.result)[projection.channel_axis] for projection in cut.sources]
    roles = [cut.roles_of(projection) for projection in cut.sources]
    biases = late_biases(cut, probe, slots)
    weight_roles = {slot: cut.roles_at(slot) for slot in slots if slot not in biases}

    # Each reading has its layouts of the columns, and the roles of the slots that may be weights.
    readings = [([_as_the_model_packs(widths, roles, shape), _by_role(widths, roles, shape)], weight_roles)]
    if cut.attentions[0].products:
        # The scores may be computed transposed, with k as the first operand.
        transposed = _by_role(widths, list(map(_with_q_and_k_swapped, roles)), shape)
        swapped_roles = {slot: _with_q_and_k_swapped(weight_roles[slot]) for slot in weight_roles}
        readings.append(([transposed], swapped_roles))

    distinct = {}
    for layouts, slot_roles in readings:
        choices = list(islice(_weight_choices(cut, shape, probe, slot_roles), MAX_WEIGHT_CHOICES)) or [{}]
        for weights, columns in product(choices, filter(None, layouts)):
            key = np.concatenate(columns).tobytes(), tuple(weights.items())
            distinct[key] = Binding(columns, weights, biases)

    if not distinct or len(cut.expansions) != len(shape.expansions):
        in_file = _projections_in_words(zip(roles, widths, strict=True))
        in_model = _projections_in_words(
            (projection.roles, projection.width) for projection in shape.projections
        )
        raise NotRunError(f"its projections ({in_file}) could not be matched with the model's ({in_model})")
    return list(distinct.values())


def _with_q_and_k_swapped(roles: Roles) -> Roles:
    return frozenset({Q: K, K: Q}.get(role, role) for role in roles)


def late_biases(cut: Cut, probe: Evaluation, slots: Sequence[Slot]) -> list[Slot]:
    """Return the vectors that are added to a projection's result, with only splits and views in between."""

    def is_bias(slot: Slot) -> bool:
        node, index = slot
        shape = probe.shape(cut.constants[slot])
        if operator(node) == "Add":
            operand = node.inputs[1 - index]
        elif (operator(node), index) == PACKED_BIAS:
            operand = node.inputs[0]
        else:
            return False

        earlier_nodes = cut.behind([operand] if operand else [])
        between = (earlier for earlier in earlier_nodes if earlier.outputs[0] in cut.flow.content)
        is_projected = operand in cut.flow.content and all(operator(step) in SPLITS for step in between)
        return is_projected and math.prod(shape) == shape[-1]

    return list(filter(is_bias, slots))


def _projections_in_words(projections: Iterable[tuple[Roles, int]]) -> str:
    """Return a text such as "q of 8, kv of 8"."""
    texts = []
    for roles, width in projections:
        name = "".join(role for role in ROLE_ORDER if role in roles)
        texts.append(f"{name} of {width}")
    return ", ".join(texts) or "none"


def _as_the_model_packs(widths: list[int], roles: list[Roles], shape: LayerShape) -> list[np.ndarray]:
    """Return each source's columns if each is one of the model's projections, whole, or else nothing."""
    free = list(shape.projections)
    layout = []
    for width, source_roles in zip(widths, roles, strict=True):
        # A split may blur a source's roles, but not lose one.
        matches = [
            projection
            for projection in free
            if projection.width == width and projection.roles <= source_roles
        ]
        if not matches:
            return []
        free.remove(matches[0])
        layout.append(np.arange(shape.width)[matches[0].span])
    return [] if free else layout


def _by_role(widths: list[int], roles: list[Roles], shape: LayerShape) -> list[np.ndarray]:
    """Give each source the next columns of its roles. Return nothing unless they come out even.

    A packed source has q, then k, then v.
    """
    free = {role: shape.columns(role) for role in ROLE_ORDER}
    layout = []
    for width, source_roles in zip(widths, roles, strict=True):
        parts = [np.empty(0, int)]
        for role in ROLE_ORDER:
            if role in source_roles or role == OTHER:
                lacking = width - sum(map(len, parts))
                taken = free[role][:lacking]
                free = {name: columns[~np.isin(columns, taken)] for name, columns in free.items()}
                parts.append(taken)
        layout.append(np.concatenate(parts))

    is_complete = [len(columns) for columns in layout] == widths and not any(map(len, free.values()))
    return layout if is_complete else []


def _weight_choices(
    cut: Cut, shape: LayerShape, probe: Evaluation, slot_roles: Mapping[Slot, Roles]
) -> Iterator[dict[Slot, SmallWeight]]:
    """Yield the ways to assign the model's small weights to slots of the cut.

    Weights of one role and size are taken in order. The file may have more constants among them.
    """
    groups: dict[tuple[str, int], list[SmallWeight]] = {}
    for weight in shape.weights:
        for role in sorted(weight.roles):
            groups.setdefault((role, math.prod(weight.shape)), []).append(weight)

    options_by_group = []
    for (role, size), weights in groups.items():
        of_that_size = [slot for slot in slot_roles if probe.type(cut.constants[slot]).size == size]
        fitting = [slot for slot in of_that_size if role in slot_roles[slot]]
        # A constant that serves q and k alike is more likely a table than a weight of either.
        fitting = [slot for slot in fitting if slot_roles[slot] <= weights[0].roles] or fitting
        selections = islice(combinations(fitting, min(len(fitting), len(weights))), MAX_WEIGHT_CHOICES)
        options_by_group.append([dict(zip(slots, weights, strict=False)) for slots in selections])

    for options in product(*options_by_group):
        pairs = [pair for option in options for pair in option.items()]
        assigned = dict(pairs)
        # One use of a constant cannot stand for two weights.
        if all(assigned[slot] is weight for slot, weight in pairs):
            yield _uses_in_branches(cut, assigned, slot_roles) | assigned


def _uses_in_branches(
    cut: Cut, assigned: Mapping[Slot, SmallWeight], slot_roles: Mapping[Slot, Roles]
) -> dict[Slot, SmallWeight]:
    """Return the uses of the assigned constants inside an If, since each branch may read the same weight."""
    by_use = {(cut.constants[slot], slot_roles[slot]): weight for slot, weight in assigned.items()}
    in_branches = {}
    for slot, roles in slot_roles.items():
        node, _ = slot
        use = cut.constants[slot], roles
        if node.graph in cut.flow.owners and use in by_use:
            in_branches[slot] = by_use[use]
    return in_branches


def with_other_pairing(binding: Binding, shape: LayerShape, layout: Layout) -> Binding | None:
    """Return the binding for weights that were made for the other usual pairing, or None if there is none.

    It reorders the channels of q and k.
    """
    if layout.head_dim != shape.head_dim or shape.weights:
        return None
    other = replace(layout, pairing="adjacent" if layout.pairing == "half" else "half")
    channels = np.arange(layout.head_dim)
    channels[np.concatenate(other.read)] = np.concatenate(layout.read)

    moved = np.arange(shape.width)
    for role in (Q, K):
        moved[shape.columns(role)] = shape.columns(role).reshape(-1, layout.head_dim)[:, channels].ravel()
    return replace(binding, columns=[moved[column] for column in binding.columns])
