"""Swaps the RoPE modules of known classes for exportable ones, each only if it behaves the same on probes."""

import itertools
from collections.abc import Callable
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
    OURS,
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


@dataclass
class Patched:
    """By each module's name: what it was, or why it stays."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    # The last position that the swapped modules take, if they look positions up.
    max_position: int | None = None


class _LeaveError(Exception):
    pass


def swap_known(model: nn.Module, chosen: Target, max_position: int | None) -> Patched:
    """transformers' rotary modules and DINOv3's class."""
    result = Patched()
    done = dict[nn.Module, nn.Module]()
    for name, module in list(rope_modules(model)):
        if not (is_from_transformers(module) or is_dinov3_class(module) or isinstance(module, OURS)):
            continue
        try:
            done[module] = done.get(module) or _replacement(module, chosen, max_position)
        except _LeaveError as error:
            result.left[name] = str(error)
            continue
        model.set_submodule(name, done[module].train(module.training))
        result.swapped[name] = type(module).__name__
    limits = [each.guard.max_position for each in model.modules() if isinstance(each, PositionTables)]
    result.max_position = min(limits, default=None)
    return result


def _replacement(module: nn.Module, target: Target, max_position: int | None) -> nn.Module:
    if isinstance(module, OURS):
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
    if is_dinov3_class(module):
        return _same_on_grids(module, dinov3_drop_in(module), lambda each, h, w: each(H=h, W=w))
    variants = variants_of(module)
    assert variants[0].upstream is not None
    driver = variants[0].upstream.family.driver
    if driver == "pixels":
        ours = ExportableImageRotary(module)
        high, wide = ours.patch_size
        return _same_on_grids(module, ours, lambda each, h, w: each(torch.zeros(1, 3, h * high, w * wide)))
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


def _fresh(module: nn.Module) -> nn.Module:
    return fresh_copy(module).cpu().eval()


def _same_on_grids(
    original: nn.Module, ours: nn.Module, call: Callable[[nn.Module, int, int], Any]
) -> nn.Module:
    for grid in SWAPPED_MODULE_GRIDS:
        for theirs, mine in zip(call(_fresh(original), *grid), call(_fresh(ours), *grid), strict=True):
            # Angles reach a few turns, and upstream forms them in the tables' own type.
            tolerance = max(64 * torch.finfo(theirs.dtype).eps, 1e-4)
            if theirs.shape != mine.shape or not torch.allclose(theirs.float(), mine.float(), 0, tolerance):
                raise _LeaveError(f"it does not compute DINOv3's tables at {grid[0]}x{grid[1]}")
    return ours


def _matching_tables(
    module: nn.Module, variant: Variant, target: Target, max_position: int | None
) -> tuple[PositionTables, TableForm]:
    rope = variant.rope
    extra = [variant.layer_type] if variant.layer_type else []
    last = PositionRange.to_build(rope, target, max_position).last
    threshold = rope.schedule.threshold or 8
    random = torch.Generator().manual_seed(0)
    shape = {"sequence": (2, 6), "mrope": (3, 2, 6), "axial": (6, 2)}[rope.kind]
    probes = []
    for reach in {min(each, last) for each in (7, threshold - 1, threshold, 2 * threshold, last)}:
        positions = torch.randint(0, reach + 1, shape, generator=random)
        positions.view(-1)[-1] = reach
        probes.append((positions, _fresh(module)(torch.zeros(1), positions, *extra)))
    positions, answer = probes[0]
    if not isinstance(answer, tuple):
        raise _LeaveError("it returns complex numbers, which the exporter splits into real ones itself")
    halved = _fresh(module)(torch.zeros(1, dtype=torch.float16), positions, *extra)[0].dtype == torch.float16
    leading_axes = answer[0].dim() - (2 if rope.kind == "axial" else 3)
    for pairing, sin_first in itertools.product((None, *get_args(Pairing)), (False, True)):
        if pairing == "half-per-axis" and rope.layout.pairs % 2:
            continue
        laid_out = replace(rope, layout=replace(rope.layout, pairing=pairing)) if pairing else rope
        tables = PositionTables(laid_out, target, last, "channels" if pairing else "pairs")
        form = TableForm(sin_first, leading_axes, halved)
        ours = ExportableRotary(None, {None: (tables, form)})
        if all(_close(answer, ours(torch.zeros(1), positions), positions) for positions, answer in probes):
            return tables, form
    raise _LeaveError(
        "its tables are not those that its config describes; were its buffers changed or rounded?"
    )


def _close(theirs: tuple[Tensor, ...], ours: tuple[Tensor, ...], positions: Tensor) -> bool:
    """Upstream's fp32 angles lose accuracy in proportion to the position."""
    tolerance = 4 * ANGLE_ROUNDINGS * FP32.roundoff * (int(positions.max()) + 1)
    return all(
        a.shape == b.shape and torch.allclose(a, b, 0, tolerance) for a, b in zip(theirs, ours, strict=True)
    )
