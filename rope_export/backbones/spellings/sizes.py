"""float(size), int(tensor) and math.sqrt(size) keep a size symbolic, where Python's own would bake it in."""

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

SYMBOLIC = (torch.SymInt, torch.SymFloat)
# What follows the last keyword argument of a call, before Python 3.13 and since.
KEYWORD_NAMES = ("KW_NAMES", "LOAD_CONST")
Told = Callable[[str], None]


def converts_numbers(code: CodeType) -> bool:
    """Whether it calls float or int. Other modules are left alone, since they may compare types with them."""
    return not {"float", "int"}.isdisjoint(code.co_names) and any(
        instruction.opname == "LOAD_GLOBAL"
        and instruction.argval in ("float", "int")
        and "NULL" in instruction.argrepr
        for instruction in dis.get_instructions(code)
    )


def names_types(code: CodeType) -> bool:
    """As in dtype=float, where torch takes nothing but the real one."""
    return ("dtype",) in [const[-1:] for const in code.co_consts if isinstance(const, tuple)] and any(
        instruction.opname == "LOAD_GLOBAL"
        and instruction.argval in ("float", "int")
        and "NULL" not in instruction.argrepr
        and after.opname in KEYWORD_NAMES
        for instruction, after in itertools.pairwise(dis.get_instructions(code))
    )


def _stand_in(kind: type, symbolic: Callable[[Any], Any], told: Told) -> type:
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
            value = args[0].item() if args and isinstance(args[0], Tensor) else next(iter(args), None)
            if not isinstance(value, SYMBOLIC):
                return kind(*args, **kwargs)
            told(f"{kind.__name__}() keeps a size dynamic")
            return symbolic(value)

    return StandIn(kind.__name__, (kind,), {})


@contextmanager
def watching_sizes(baked: Callable[[], None]) -> Iterator[None]:
    """Calls `baked` wherever a dynamic size must become a plain number, as for range(size)."""

    def watched(own: Callable[..., Any]) -> Callable[..., Any]:
        def guard(node: SymNode, *place: Any) -> Any:
            if node.expr.free_symbols:
                baked()
            return own(node, *place)

        return guard

    guards = {"guard_int": watched(SymNode.guard_int), "guard_float": watched(SymNode.guard_float)}
    with ExitStack() as stack:
        for name, guard in guards.items():
            stack.enter_context(mock.patch.object(SymNode, name, guard))
        yield


@contextmanager
def symbolic_numbers(converting: Iterable[str], running: Iterable[str], told: Told) -> Iterator[None]:
    """The arguments name Python modules: those that call float or int, and all whose code runs."""
    root = math.sqrt

    def sqrt(value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return root(value)
        told("math.sqrt() keeps a size dynamic")
        return torch.sym_float(value) ** 0.5

    with ExitStack() as stack:
        for kind, symbolic in ((float, torch.sym_float), (int, torch.sym_int)):
            stand_in = _stand_in(kind, symbolic, told)
            for module in (sys.modules[name] for name in converting):
                if kind.__name__ not in vars(module):
                    stack.enter_context(mock.patch.object(module, kind.__name__, stand_in, create=True))
        for module in (math, *(sys.modules[name] for name in running)):
            if vars(module).get("sqrt") is root:
                stack.enter_context(mock.patch.object(module, "sqrt", sqrt))
        yield
