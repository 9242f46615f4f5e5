"""`patch`: make a model's RoPE exportable in place, however it is written."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import call, spare_copy, tensors_for
from rope_export.backbones.input_axes import traced_size
from rope_export.backbones.inputs import Inputs
from rope_export.backbones.loading.known_inputs import known_inputs
from rope_export.backbones.recognition.by_class import OURS, rope_modules
from rope_export.backbones.recognition.by_value import EagerTable, tables_in
from rope_export.backbones.recognition.origins import table_origins
from rope_export.backbones.reference.bf16_rounding import is_only_rounded, without_bf16
from rope_export.backbones.spellings.mending import MendedMethod, Spellings
from rope_export.backbones.spellings.survey import spellings_of
from rope_export.backbones.tracing.failures import export_finding
from rope_export.backbones.tracing.quick_trace import quick_trace
from rope_export.backbones.tracing.size_branches import sizes_past_assumptions
from rope_export.backbones.tracing.swapping import Patched, swap_known
from rope_export.core.errors import RequestError, summary
from rope_export.core.sizes import Size, parse_max_position
from rope_export.core.targets import parse_target
from rope_export.core.trial_sizes import PATCHED_MODEL
from rope_export.system.api_lock import exclusive

# Of cos and sin at such small sizes, whose angles are formed in fp32.
TOLERANCE = 1e-4
MAX_PROBED_TOKENS = 1400
UNKNOWN_INPUTS = "its class is not known here, and neither are the model's inputs: pass them as `inputs`"


@exclusive
def patch(
    model: nn.Module,
    *,
    target: str = "portable",
    max_position: int | None = None,
    inputs: Inputs | None = None,
) -> Patched:
    """Change `model` in place. Its state dict keeps its keys, and it still trains.

    Args:
        target: Decides the operators of the lookups that replace transformers' rotary modules.
        max_position: The last position of those lookups.
        inputs: How the model is fed, where neither its config nor its first layer says.
    """
    if not isinstance(model, nn.Module):
        raise RequestError(
            f"patch takes a torch module, not {type(model).__name__}.", "Pass the loaded model."
        )
    result = swap_known(model, parse_target(target), parse_max_position(max_position))
    named = [name for name, module in rope_modules(model) if not isinstance(module, OURS)]
    if any(isinstance(module, OURS) for module in model.modules()) and not named:
        return result
    if isinstance(vars(model).get("forward"), MendedMethod):
        result.left |= dict.fromkeys(named or ["model"], "it is exportable already")
    elif (inputs := inputs or known_inputs(model)) is None:
        result.left = dict.fromkeys(named or ["model"], UNKNOWN_INPUTS) | result.left
    else:
        _mend(model, inputs, named, result)
    return result


def _mend(model: nn.Module, inputs: Inputs, named: list[str], result: Patched) -> None:
    sizes = list(_sizes_taken(model, inputs)) or [traced_size(inputs)]
    try:
        arrays = inputs.make(sizes[0])
        tables = tables_in(partial(call, spare_copy(model), tensors_for(model, arrays)))
        sources = table_origins(model, arrays, tables)
        spellings = spellings_of(model, arrays)
    except Exception as error:  # a model raises whatever its code does
        result.left = (
            dict.fromkeys(named or ["model"], f"the model does not run. {summary(error)}") | result.left
        )
        return
    origins = {origin.path: origin.label for origin in sources} or {"model": "its own forward"}
    try:
        if not tables:
            raise _DifferenceError("nothing in the model rotates by cos and sin")
        untried = _compare_with_trace(model, inputs, sizes, spellings)
        reason = None
    except _DifferenceError as error:
        untried = []
        reason = str(error)
    # A known module that was left for being other than its config says has nothing to gain.
    if reason or (result.left and not spellings.mended):
        result.left = dict.fromkeys(origins if reason else (), reason or "") | result.left
        return
    methods = {(origin.module, origin.name) for origin in sources if origin.is_method} | {("", "forward")}
    for path, name in methods:
        owner = model.get_submodule(path or "")
        setattr(owner, name, MendedMethod(model, owner, name, spellings))
    result.swapped |= origins
    result.left = {name: why for name, why in result.left.items() if name not in origins}
    if untried:
        result.left["a branch"] = f"the model may do something else at {untried[0]}, which no trace holds"


def _sizes_taken(model: nn.Module, inputs: Inputs) -> Iterator[Size]:
    """The first is traced. A model that takes one size only has no other."""
    own: Any = next(
        (
            module.grid_size
            for module in model.modules()
            if isinstance(getattr(module, "grid_size", None), tuple)
        ),
        None,
    )
    trained = [Size(own[0] * own[1], own, 2)] if own and len(own) == 2 and inputs.grid else []
    for sizes in ((traced_size(inputs), *PATCHED_MODEL.of(inputs.grid)), trained):
        taken = []
        for size in (each if inputs.batched else replace(each, batch=1) for each in sizes):
            # A size at which the model raises is not one of its sizes. With none left, nothing is patched.
            with suppress(Exception), torch.no_grad():
                call(spare_copy(model), tensors_for(model, inputs.make(size)))
                taken.append(size)
        if taken:
            yield from taken
            return


class _DifferenceError(Exception):
    pass


def _compare_with_trace(
    model: nn.Module, inputs: Inputs, sizes: list[Size], spellings: Spellings
) -> list[Size]:
    """Raises _DifferenceError unless a trace with the spellings mended gives the model's own tables.

    Returns the sizes at which the trace's assumptions fail, and that are too large to try.
    """
    try:
        in_fp32 = all(parameter.dtype != torch.bfloat16 for parameter in model.parameters())
        arithmetic = without_bf16 if in_fp32 and is_only_rounded(model, inputs) else nullcontext
    except RequestError as error:
        raise _DifferenceError(error.cause.rstrip(".")) from error
    try:
        trace = quick_trace(model, inputs, spellings, sizes[0], is_dynamic=len(sizes) > 1)
    except Exception as error:  # the exporter raises many kinds
        raise _DifferenceError(export_finding(error, spellings).message) from error
    branches = sizes_past_assumptions(trace, partial(quick_trace, model, inputs, spellings))
    traced = trace.program.module(check_guards=False)
    for size in (*sizes, *(each for each in branches.sizes if each.tokens <= MAX_PROBED_TOKENS)):
        try:
            tensors = tensors_for(model, inputs.make(size))
            with arithmetic():
                own = tables_in(partial(call, spare_copy(model), tensors))
        except Exception:  # the model itself does not run there
            continue
        try:
            ours = tables_in(partial(traced, *tensors.values()))
        except Exception as error:  # an operator on a size that the trace baked in
            raise _DifferenceError(f"a trace of it does not run at {size}. {summary(error)}") from error
        if not _same_values(own, ours):
            raise _DifferenceError(f"a trace of it gives other tables at {size}")
    return [each for each in branches.sizes if each.tokens > MAX_PROBED_TOKENS]


def _same_values(own: list[EagerTable], ours: list[EagerTable]) -> bool:
    """A complex table counts as its two parts."""
    theirs, mine = (
        [part.double() for table in tables for part in _parts(table.values)] for tables in (own, ours)
    )
    return bool(mine) and all(
        any(a.shape == b.shape and torch.allclose(a, b, 0, TOLERANCE) for b in mine) for a in theirs
    )


def _parts(values: Tensor) -> tuple[Tensor, ...]:
    return (values.real, values.imag) if values.is_complex() else (values,)
