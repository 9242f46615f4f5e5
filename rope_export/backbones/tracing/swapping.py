"""Swaps the RoPE modules of known classes for exportable ones.

A module is swapped only if its replacement gives the same tables on probes: a few trial positions or grids.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import torch
from torch import Tensor, nn

from rope_export.backbones.exportable_modules import (
    ExportableImageRotary,
    ExportableRotary,
    TableForm,
    dinov3_drop_in,
)
from rope_export.backbones.recognition.by_class import (
    EXPORTABLE_CLASSES,
    is_dinov3_class,
    is_from_transformers,
    rope_modules,
    variants_of,
)
from rope_export.core.dtypes import FP32
from rope_export.core.errors import RequestError, summary
from rope_export.core.float64 import ANGLE_ROUNDINGS
from rope_export.core.layouts import Pairing
from rope_export.core.position_range import PositionRange
from rope_export.core.targets import Target
from rope_export.core.trial_sizes import SWAPPED_MODULE_GRIDS
from rope_export.graphs.tables import PositionTables
from rope_export.sources.upstream.skeleton import fresh_copy
from rope_export.sources.variant import Variant

# Probes go around this position if the RoPE has no threshold at which its frequencies change.
DEFAULT_THRESHOLD = 8
SHORT_PROBE_END = 7
# The shape of a probe's positions, by the kind of RoPE.
PROBE_SHAPES = {"sequence": (2, 6), "mrope": (3, 2, 6), "axial": (6, 2)}


@dataclass
class Patched:
    """What `patch` changed in a model, and what it did not.

    Both dicts are keyed by where a RoPE is written: the path of a module, of a method or of a stored table,
    or the name of a function. The key "model" stands for the model as a whole.

    Attributes:
        swapped: What each RoPE that is now exportable was, such as the name of its class.
        left: Why each other RoPE stays as it is. The key "a branch" warns of a size at which the model
            may do something that no trace holds.
        max_position: The last position that the swapped modules take, if they look positions up in tables.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    max_position: int | None = None


class _LeaveError(Exception):
    """A module must be left as it is. The message says why."""


def swap_known(model: nn.Module, chosen: Target, max_position: int | None) -> Patched:
    """Swap transformers' rotary modules and DINOv3's class for exportable modules, in place.

    Args:
        chosen: The target, which decides the operators of the new modules.
        max_position: The last position that they must take, or None for the default.
    """
    result = Patched()
    # A module that the model holds in several places gets one replacement.
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in list(rope_modules(model)):
        if not (
            is_from_transformers(module) or is_dinov3_class(module) or isinstance(module, EXPORTABLE_CLASSES)
        ):
            continue
        try:
            if module not in replacements:
                replacements[module] = _replacement(module, chosen, max_position)
        except _LeaveError as error:
            result.left[name] = str(error)
            continue
        model.set_submodule(name, replacements[module].train(module.training))
        result.swapped[name] = type(module).__name__

    limits = [module.guard.max_position for module in model.modules() if isinstance(module, PositionTables)]
    result.max_position = min(limits, default=None)
    return result


def _replacement(module: nn.Module, target: Target, max_position: int | None) -> nn.Module:
    """Return an exportable module that can take this one's place. Raises _LeaveError if there is none."""
    if isinstance(module, EXPORTABLE_CLASSES):
        raise _LeaveError("it is exportable already")
    if any(tensor.is_meta for tensor in module.buffers()):
        raise _LeaveError("it is on the meta device; patch the model once it is loaded")
    try:
        with torch.no_grad():
            replacement = _matching(module, target, max_position)
    except RequestError as error:
        raise _LeaveError(error.cause.rstrip(".")) from error
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise _LeaveError(f"it cannot be called as its kind usually is. {summary(error)}") from error
    if list(replacement.state_dict()) != list(module.state_dict()):
        raise _LeaveError("it keeps other values in the checkpoint")
    return replacement.to(next(module.buffers(), torch.zeros(0)).device)


def _matching(module: nn.Module, target: Target, max_position: int | None) -> nn.Module:
    """Build the exportable module of this one's kind, and check that it gives the same tables."""
    if is_dinov3_class(module):
        drop_in = dinov3_drop_in(module)
        _require_same_on_grids(module, drop_in, lambda rotary, h, w: rotary(H=h, W=w))
        return drop_in

    variants = variants_of(module)
    assert variants[0].upstream is not None
    driver = variants[0].upstream.family.driver
    if driver == "pixels":
        return _matching_image_rotary(module)
    if driver not in ("positions", "layers"):
        raise _LeaveError(
            "it reads a fixed table or takes its positions in a form of its own, and exports as it is"
        )

    tables = {
        variant.layer_type: _matching_tables(module, variant, target, max_position) for variant in variants
    }
    replacement = ExportableRotary(module.config, tables)
    # A model may read its rotary module's settings, such as `layer_types`.
    for name, value in vars(module).items():
        if not hasattr(replacement, name) and not callable(value) and not isinstance(value, Tensor):
            setattr(replacement, name, value)
    return replacement


def _matching_image_rotary(module: nn.Module) -> nn.Module:
    replacement = ExportableImageRotary(module)
    patch_height, patch_width = replacement.patch_size

    def tables_at(rotary: nn.Module, height: int, width: int) -> Any:
        return rotary(torch.zeros(1, 3, height * patch_height, width * patch_width))

    _require_same_on_grids(module, replacement, tables_at)
    return replacement


def _fresh(module: nn.Module) -> nn.Module:
    return fresh_copy(module).cpu().eval()


def _require_same_on_grids(
    original: nn.Module, replacement: nn.Module, tables_at: Callable[[nn.Module, int, int], Any]
) -> None:
    for grid in SWAPPED_MODULE_GRIDS:
        expected_tables = tables_at(_fresh(original), *grid)
        actual_tables = tables_at(_fresh(replacement), *grid)
        for expected, actual in zip(expected_tables, actual_tables, strict=True):
            # Angles reach a few turns, and upstream forms them in the tables' own type.
            tolerance = max(64 * torch.finfo(expected.dtype).eps, 1e-4)
            if not are_close(expected.float(), actual.float(), tolerance):
                raise _LeaveError(f"it does not compute DINOv3's tables at {grid[0]}x{grid[1]}")


def _matching_tables(
    module: nn.Module, variant: Variant, target: Target, max_position: int | None
) -> tuple[PositionTables, TableForm]:
    """Find the layout and the form in which a variant's tables equal those that the module returns."""
    rope = variant.rope
    layer_arguments = [variant.layer_type] if variant.layer_type else []
    last = PositionRange.to_build(rope, target, max_position).last

    def original_tables(x: Tensor, positions: Tensor) -> Any:
        return _fresh(module)(x, positions, *layer_arguments)

    probes = [
        (positions, original_tables(torch.zeros(1), positions))
        for positions in _probe_positions(variant, last)
    ]
    first_positions, first_tables = probes[0]
    if not isinstance(first_tables, tuple):
        raise _LeaveError("it returns complex numbers, which the exporter splits into real ones itself")
    tables_for_fp16 = original_tables(torch.zeros(1, dtype=torch.float16), first_positions)
    in_input_type = tables_for_fp16[0].dtype == torch.float16
    leading_axes = first_tables[0].dim() - (2 if rope.kind == "axial" else 3)

    # With no pairing, the tables have a column for each pair rather than for each channel.
    for pairing, sin_first in itertools.product((None, *get_args(Pairing)), (False, True)):
        if pairing == "half-per-axis" and rope.layout.pairs % 2:
            continue
        laid_out = replace(rope, layout=replace(rope.layout, pairing=pairing)) if pairing else rope
        tables = PositionTables(laid_out, target, last, "channels" if pairing else "pairs")
        form = TableForm(sin_first, leading_axes, in_input_type)
        candidate = ExportableRotary(None, {None: (tables, form)})
        if all(_passes_probe(candidate, positions, expected) for positions, expected in probes):
            return tables, form
    raise _LeaveError(
        "its tables are not those that its config describes; were its buffers changed or rounded?"
    )


def _probe_positions(variant: Variant, last: int) -> Iterator[Tensor]:
    """Yield random positions that end early, on either side of the RoPE's threshold, and at `last`."""
    threshold = variant.rope.schedule.threshold or DEFAULT_THRESHOLD
    random = torch.Generator().manual_seed(0)
    shape = PROBE_SHAPES[variant.rope.kind]
    ends = {min(end, last) for end in (SHORT_PROBE_END, threshold - 1, threshold, 2 * threshold, last)}
    for end in ends:
        positions = torch.randint(0, end + 1, shape, generator=random)
        positions.view(-1)[-1] = end
        yield positions


def _passes_probe(candidate: nn.Module, positions: Tensor, expected: tuple[Tensor, ...]) -> bool:
    actual = candidate(torch.zeros(1), positions)
    # Upstream's fp32 angles lose accuracy in proportion to the position.
    tolerance = 4 * ANGLE_ROUNDINGS * FP32.roundoff * (int(positions.max()) + 1)
    return all(are_close(a, b, tolerance) for a, b in zip(expected, actual, strict=True))


def are_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Tell whether two tensors have one shape, and differ nowhere by more than `tolerance`."""
    return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=tolerance)
