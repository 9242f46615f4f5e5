"""Makes float(size), int(tensor) and math.sqrt(size) keep a size symbolic, where Python's own bake it in."""

import dis
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.overrides import TorchFunctionMode

SYMBOLIC = (torch.SymInt, torch.SymFloat)
# What follows the last keyword argument of a call, before Python 3.13 and since.
KEYWORD_NAMES = ("KW_NAMES", "LOAD_CONST")
# Such a function takes a few words that say what was mended.
ReportMend = Callable[[str], None]


def converts_numbers(code: CodeType) -> bool:
    """Tell whether the code calls float or int.

    Modules that do not are left alone, since they may compare types with them.
    """
    if {"float", "int"}.isdisjoint(code.co_names):
        return False
    return any(
        _loads_number_type(instruction) and _is_for_call(instruction)
        for instruction in dis.get_instructions(code)
    )


def names_types(code: CodeType) -> bool:
    """Tell whether the code passes float or int as in `dtype=float`, where torch takes no stand-in."""
    # A call's keywords are stored as a tuple of names.
    last_keywords = [constant[-1:] for constant in code.co_consts if isinstance(constant, tuple)]
    if ("dtype",) not in last_keywords:
        return False
    return any(
        _loads_number_type(instruction) and not _is_for_call(instruction) and after.opname in KEYWORD_NAMES
        for instruction, after in itertools.pairwise(dis.get_instructions(code))
    )


def _loads_number_type(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("float", "int")


def _is_for_call(instruction: dis.Instruction) -> bool:
    """Tell whether a global is loaded in order to be called. Python then pushes a NULL beside it."""
    return "NULL" in instruction.argrepr


def _stand_in(kind: type, symbolic: Callable[[Any], Any], report: ReportMend) -> type:
    """Return a class that passes for `kind`, float or int, but converts a symbolic size with `symbolic`."""

    class StandIn(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, kind)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            value = args[0] if args else None
            if isinstance(value, Tensor):
                value = value.item()
            if not isinstance(value, SYMBOLIC):
                return kind(*args, **kwargs)
            report(f"{kind.__name__}() keeps a size dynamic")
            return symbolic(value)

    return StandIn(kind.__name__, (kind,), {})


@contextmanager
def watching_sizes(on_baked: Callable[[], None]) -> Iterator[None]:
    """Call `on_baked` wherever a dynamic size must become a plain number, as for range(size)."""

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        def guard(node: SymNode, *place: Any) -> Any:
            if node.expr.free_symbols:
                on_baked()
            return original(node, *place)

        return guard

    with (
        mock.patch.object(SymNode, "guard_int", watched(SymNode.guard_int)),
        mock.patch.object(SymNode, "guard_float", watched(SymNode.guard_float)),
    ):
        yield


@contextmanager
def symbolic_numbers(converting: Iterable[str], running: Iterable[str], report: ReportMend) -> Iterator[None]:
    """Replace float, int and math.sqrt in the model's code with versions that keep a size symbolic.

    Args:
        converting: The names of the Python modules that call float or int.
        running: The names of all the Python modules whose code runs in the model.
        report: Is called whenever a size is kept symbolic.
    """
    original_sqrt = math.sqrt

    def sqrt(value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return original_sqrt(value)
        report("math.sqrt() keeps a size dynamic")
        return torch.sym_float(value) ** 0.5

    with ExitStack() as stack:
        for kind, symbolic in ((float, torch.sym_float), (int, torch.sym_int)):
            stand_in = _stand_in(kind, symbolic, report)
            for module in (sys.modules[name] for name in converting):
                if kind.__name__ not in vars(module):
                    stack.enter_context(mock.patch.object(module, kind.__name__, stand_in, create=True))

        # A module that imported sqrt from math has a reference of its own.
        for module in (math, *(sys.modules[name] for name in running)):
            if vars(module).get("sqrt") is original_sqrt:
                stack.enter_context(mock.patch.object(module, "sqrt", sqrt))
        yield


class SignedSlices(TorchFunctionMode):
    """Assumes that each bound of a slice keeps the sign that it has in the trace.

    Where a bound such as `length - 4` could have either, the trace knows nothing of the slice's length, and
    cannot follow a branch on it. The assumption is tested as any other is, at a size that breaks it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__getitem__", "__setitem__"):
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            bounds = (bound for part in parts if isinstance(part, slice) for bound in (part.start, part.stop))
            for bound in bounds:
                if isinstance(bound, torch.SymInt) and bound.node.has_hint():
                    torch._check(bound >= 0 if bound.node.hint >= 0 else bound < 0)
        return func(*args, **kwargs or {})
