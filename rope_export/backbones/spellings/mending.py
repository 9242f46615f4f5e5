"""Every spelling at once, around a call of a model or of one of its methods."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rope_export.backbones.spellings.caches import fresh_caches
from rope_export.backbones.spellings.complex_numbers import Complex, native
from rope_export.backbones.spellings.operators import ExportableOperators
from rope_export.backbones.spellings.sizes import (
    converts_numbers,
    names_types,
    symbolic_numbers,
    watching_sizes,
)
from rope_export.backbones.spellings.stored_values import StoredConditions

FIXES_A_SIZE = "fixes a size"
LIBRARIES = frozenset(
    {"torch", "numpy", "sympy", "rope_export", "onnxscript", "onnx_ir", *sys.stdlib_module_names}
)


def is_models_code(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")
    return name in sys.modules and name.partition(".")[0] not in LIBRARIES and not is_generated


@dataclass
class Spellings:
    # The names of the Python modules whose code runs in the model, and of those that call float or int there.
    running: set[str] = field(default_factory=set)
    converting: set[str] = field(default_factory=set)
    # Those that pass them to torch as types.
    naming_types: set[str] = field(default_factory=set)
    # The name of each function of the model that ran.
    functions: set[str] = field(default_factory=set)
    # What was mended, and the first line where it was.
    mended: dict[str, str] = field(default_factory=dict)
    # The first line that called each of torch's functions, and under FIXES_A_SIZE the first that did so.
    lines: dict[str, tuple[str, int] | None] = field(default_factory=dict)
    # By module and attribute: each cached length as it was before the model ran, to make its table anew.
    counters: dict[tuple[str, str], int | None] = field(default_factory=dict)
    # What held at each `if` on sizes in the latest trace.
    conditions: list[Any] = field(default_factory=list)
    # By name. Only for a model that is traced right away, since they go stale.
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    _active: ClassVar[bool] = False

    def note(self, frame: FrameType, seen: set[CodeType]) -> None:
        """Takes in a frame of an eager run."""
        if frame.f_code not in seen:
            seen.add(frame.f_code)
            self.running.add(name := frame.f_globals["__name__"])
            if names_types(frame.f_code):
                self.naming_types |= {name}
            if converts_numbers(frame.f_code):
                self.converting |= {name}

    def call(self, model: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # torch.export's strict mode reads bytecode, and cannot follow any of this.
        if torch.compiler.is_dynamo_compiling() or Spellings._active or not torch.compiler.is_exporting():
            return function(*args, **kwargs)
        with self._applied(model):
            result = function(*args, **kwargs)
        return (
            tree_map(native, result)
            if any(isinstance(leave, Complex) for leave in tree_leaves(result))
            else result
        )

    @contextmanager
    def _applied(self, model: nn.Module) -> Iterator[None]:
        in_bf16 = any(weight.dtype == torch.bfloat16 for weight in model.parameters())
        in_float64 = any(weight.dtype == torch.float64 for weight in model.parameters())
        dtypes = [
            dtype for dtype, meant in ((torch.bfloat16, in_bf16), (torch.float64, in_float64)) if not meant
        ]
        Spellings._active = True
        try:
            with (
                fresh_caches(model, self.running, self._tell),
                symbolic_numbers(self.converting - self.naming_types, self.running, self._tell),
                watching_sizes(partial(self._note_line, FIXES_A_SIZE)),
                ExportableOperators(dtypes, self._tell),
                StoredConditions(model, self.buffers, self._tell),
                self._noting_conditions(),
                _Watching(self._note_line),
            ):
                for (path, name), value in self.counters.items():
                    setattr(model.get_submodule(path), name, value)
                yield
        finally:
            Spellings._active = False

    def _noting_conditions(self) -> AbstractContextManager[object]:
        own = torch.SymBool.__bool__
        self.conditions = []

        def noting(condition: Any) -> bool:
            formula = condition.node.expr
            holds = own(condition)
            if is_models_code(sys._getframe(1)):
                self.conditions.append(formula if holds else ~formula)
            return holds

        return mock.patch.object(torch.SymBool, "__bool__", noting)

    def _tell(self, what: str) -> None:
        if what not in self.mended and (place := _models_line()):
            self.mended[what] = f"{Path(place[0]).name}, line {place[1]}"

    def _note_line(self, name: str) -> None:
        if name not in self.lines:
            self.lines[name] = _models_line()


class _Watching(TorchFunctionMode):
    def __init__(self, called: Callable[[str], None]) -> None:
        super().__init__()
        self._called = called

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._called(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})


def _models_line() -> tuple[str, int] | None:
    stack = traceback.walk_stack(sys._getframe())
    return next(((frame.f_code.co_filename, line) for frame, line in stack if is_models_code(frame)), None)


class MendedMethod:
    """Takes the place of a module's method. Outside an export it is that method."""

    def __init__(self, model: nn.Module, owner: nn.Module, name: str, spellings: Spellings) -> None:
        self._model = model
        self._owner = owner
        self.__name__ = name
        self._spellings = spellings
        self._own = vars(owner).get(name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or getattr(type(self._owner), self.__name__).__get__(self._owner)

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it."""
        return getattr(type(self._owner), self.__name__).__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._spellings.call(self._model, partial(self.__wrapped__, *args, **kwargs))
