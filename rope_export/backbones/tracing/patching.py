"""`patch` makes a model's RoPE exportable in place, however it is written.

Modules of known classes are swapped for exportable ones. Any other RoPE keeps its code, and has its spellings
mended during an export, provided that a trial trace gives the same tables as the model.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import call, spare_copy, tensors_for
from rope_export.backbones.input_axes import traced_size
from rope_export.backbones.inputs import Inputs
from rope_export.backbones.loading.known_inputs import known_inputs
from rope_export.backbones.recognition.by_class import EXPORTABLE_CLASSES, rope_modules
from rope_export.backbones.recognition.by_value import EagerTable, tables_in
from rope_export.backbones.recognition.origins import TableOrigin, table_origins
from rope_export.backbones.reference.bf16_rounding import is_only_rounded, without_bf16
from rope_export.backbones.spellings.mending import MendedMethod, Spellings
from rope_export.backbones.spellings.survey import spellings_of
from rope_export.backbones.tracing.failures import export_finding
from rope_export.backbones.tracing.quick_trace import quick_trace
from rope_export.backbones.tracing.size_branches import sizes_past_assumptions
from rope_export.backbones.tracing.swapping import Patched, are_close, swap_known
from rope_export.core.errors import RequestError, summary
from rope_export.core.sizes import Size, parse_max_position
from rope_export.core.targets import parse_target
from rope_export.core.trial_sizes import PATCHED_MODEL
from rope_export.system.api_lock import exclusive

# This bounds the error of cos and sin at the small sizes that are tried, whose angles are formed in fp32.
TOLERANCE = 1e-4
# The model is not run at a branch that takes more tokens than this.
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
    """Make a model's RoPE exportable, in place. Its state dict keeps its keys, and it still trains.

    A RoPE that cannot be made exportable raises no error. It stays as it is, and the result says why.

    Args:
        model: The loaded torch module.
        target: The name of the target. It decides the operators of the table lookups that replace
            transformers' rotary modules.
        max_position: The last position that those lookups take. By default the model and the target decide.
        inputs: How the model is fed, where neither its config nor its first layer says: a `Tokens`, an
            `Image` or a `Custom`.

    Returns:
        A `Patched`, which says what was swapped, what was left and why.

    Raises:
        RequestError: `model` is no torch module, `target` is unknown, or `max_position` is out of range.
    """
    if not isinstance(model, nn.Module):
        raise RequestError(
            f"patch takes a torch module, not {type(model).__name__}.", "Pass the loaded model."
        )
    result = swap_known(model, parse_target(target), parse_max_position(max_position))
    unswapped = [name for name, module in rope_modules(model) if not isinstance(module, EXPORTABLE_CLASSES)]
    if any(isinstance(module, EXPORTABLE_CLASSES) for module in model.modules()) and not unswapped:
        return result

    names = unswapped or ["model"]
    if isinstance(vars(model).get("forward"), MendedMethod):
        result.left |= dict.fromkeys(names, "it is exportable already")
        return result

    inputs = inputs or known_inputs(model)
    if inputs is None:
        _leave(result, names, UNKNOWN_INPUTS)
    else:
        _mend(model, inputs, names, result)
    return result


def _leave(result: Patched, names: Iterable[str], reason: str) -> None:
    """Record why these RoPEs stay as they are. One that has a reason already keeps it."""
    result.left = dict.fromkeys(names, reason) | result.left


def _mend(model: nn.Module, inputs: Inputs, names: list[str], result: Patched) -> None:
    """Have the model's spellings mended in every later export, and record the outcome in `result`.

    `names` are the RoPEs to record as left if the model does not even run.
    """
    sizes = _sizes_taken(model, inputs) or [traced_size(inputs)]
    try:
        arrays = inputs.make(sizes[0])
        tables = tables_in(partial(call, spare_copy(model), tensors_for(model, arrays)))
        origins = table_origins(model, arrays, tables)
        spellings = spellings_of(model, arrays)
    except Exception as error:  # a model raises whatever its code does
        _leave(result, names, f"the model does not run. {summary(error)}")
        return

    labels = {origin.path: origin.label for origin in origins} or {"model": "its own forward"}
    if not tables:
        _leave(result, labels, "nothing in the model rotates by cos and sin")
        return
    try:
        untried_sizes = _compare_with_trace(model, inputs, sizes, spellings)
    except _DifferenceError as error:
        _leave(result, labels, str(error))
        return
    # A known module that was left for being other than its config says has nothing to gain.
    if result.left and not spellings.mended:
        return

    _install_mended_methods(model, origins, spellings)
    result.swapped |= labels
    result.left = {name: reason for name, reason in result.left.items() if name not in labels}
    if untried_sizes:
        result.left["a branch"] = (
            f"the model may do something else at {untried_sizes[0]}, which no trace holds"
        )


def _install_mended_methods(model: nn.Module, origins: list[TableOrigin], spellings: Spellings) -> None:
    """Wrap the model's `forward`, and each method that makes its tables."""
    methods = {(origin.module, origin.name) for origin in origins if origin.is_method} | {("", "forward")}
    for path, name in methods:
        owner = model.get_submodule(path or "")
        setattr(owner, name, MendedMethod(model, owner, name, spellings))


def _sizes_taken(model: nn.Module, inputs: Inputs) -> list[Size]:
    """Return the usual trial sizes at which the model runs, or failing those the size it was trained at.

    The first is the one to trace. A model that takes one size only has no other.
    """
    trained_sizes = _trained_sizes(model, inputs)
    usual_sizes = [traced_size(inputs), *PATCHED_MODEL.of(inputs.grid)]
    return _sizes_that_run(model, inputs, usual_sizes) or _sizes_that_run(model, inputs, trained_sizes)


def _trained_sizes(model: nn.Module, inputs: Inputs) -> list[Size]:
    """Return the size that the first module with a `grid_size` states, if that is a grid of an image."""
    for module in model.modules():
        grid = getattr(module, "grid_size", None)
        if not isinstance(grid, tuple):
            continue
        if len(grid) == 2 and inputs.grid:
            return [Size(grid[0] * grid[1], grid, batch=2)]
        break
    return []


def _sizes_that_run(model: nn.Module, inputs: Inputs, sizes: list[Size]) -> list[Size]:
    taken = []
    for size in sizes:
        if not inputs.batched:
            size = replace(size, batch=1)
        # A size at which the model raises is not one of its sizes. With none left, nothing is patched.
        with suppress(Exception), torch.no_grad():
            call(spare_copy(model), tensors_for(model, inputs.make(size)))
            taken.append(size)
    return taken


class _DifferenceError(Exception):
    """A trace of the model fails, or is not the model. The message says how."""


def _compare_with_trace(
    model: nn.Module, inputs: Inputs, sizes: list[Size], spellings: Spellings
) -> list[Size]:
    """Check that a trace with the spellings mended gives the model's own tables.

    Returns:
        The sizes at which the trace's assumptions fail, and that are too large to try.

    Raises:
        _DifferenceError: The model cannot be traced, or the trace gives other tables.
    """
    arithmetic = _reference_arithmetic(model, inputs)
    try:
        trace = quick_trace(model, inputs, spellings, sizes[0], is_dynamic=len(sizes) > 1)
    except Exception as error:  # the exporter raises many kinds
        raise _DifferenceError(export_finding(error, spellings).message) from error

    branches = sizes_past_assumptions(trace, partial(quick_trace, model, inputs, spellings))
    small_branch_sizes = [size for size in branches.sizes if size.tokens <= MAX_PROBED_TOKENS]
    traced = trace.program.module(check_guards=False)
    for size in (*sizes, *small_branch_sizes):
        try:
            tensors = tensors_for(model, inputs.make(size))
            with arithmetic():
                model_tables = tables_in(partial(call, spare_copy(model), tensors))
        except Exception:  # the model itself does not run there
            continue
        try:
            traced_tables = tables_in(partial(traced, *tensors.values()))
        except Exception as error:  # an operator on a size that the trace baked in
            raise _DifferenceError(f"a trace of it does not run at {size}. {summary(error)}") from error
        if not _same_values(model_tables, traced_tables):
            raise _DifferenceError(f"a trace of it gives other tables at {size}")
    return [size for size in branches.sizes if size.tokens > MAX_PROBED_TOKENS]


def _reference_arithmetic(model: nn.Module, inputs: Inputs) -> Callable[[], AbstractContextManager[object]]:
    """Return the context to run the model in, so that it rounds to bf16 no more than its trace does."""
    try:
        in_fp32 = all(parameter.dtype != torch.bfloat16 for parameter in model.parameters())
        if in_fp32 and is_only_rounded(model, inputs):
            return without_bf16
    except RequestError as error:
        raise _DifferenceError(error.cause.rstrip(".")) from error
    return nullcontext


def _same_values(model_tables: list[EagerTable], traced_tables: list[EagerTable]) -> bool:
    """Tell whether the trace has tables, and each of the model's is among them."""
    model_parts = _real_parts(model_tables)
    traced_parts = _real_parts(traced_tables)
    if not traced_parts:
        return False
    return all(
        any(are_close(expected, actual, TOLERANCE) for actual in traced_parts) for expected in model_parts
    )


def _real_parts(tables: list[EagerTable]) -> list[Tensor]:
    """Return the tables' values in float64. A complex table counts as its two parts."""
    parts = []
    for table in tables:
        if table.values.is_complex():
            parts += [table.values.real, table.values.imag]
        else:
            parts.append(table.values)
    return [part.double() for part in parts]
