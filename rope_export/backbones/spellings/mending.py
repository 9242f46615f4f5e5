"""Mends every spelling at once, around a call of a model or of one of its methods."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ClassVar, TypeVar
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rope_export.backbones.spellings.caches import fresh_caches
from rope_export.backbones.spellings.complex_numbers import Complex, native
from rope_export.backbones.spellings.operators import ExportableOperators
from rope_export.backbones.spellings.sizes import (
    SignedSlices,
    converts_numbers,
    names_types,
    symbolic_numbers,
    watching_sizes,
)
from rope_export.backbones.spellings.stored_values import StoredConditions
from rope_export.core.errors import root_cause

# This key of `Spellings.lines` holds the first line that turned a dynamic size into a plain number.
FIXES_A_SIZE = "fixes a size"
# A file and the number of a line in it.
Line = tuple[str, int]
Traced = TypeVar("Traced")
LIBRARIES = frozenset(
    {"torch", "numpy", "sympy", "rope_export", "onnxscript", "onnx_ir", *sys.stdlib_module_names}
)


def is_models_code(frame: FrameType) -> bool:
    """Tell whether a frame runs the model's own code, and not a library's or what torch generated."""
    name = str(frame.f_globals.get("__name__"))
    is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")
    return name in sys.modules and name.partition(".")[0] not in LIBRARIES and not is_generated


@dataclass
class Spellings:
    """What is known of a model's code, and what was mended in it.

    `survey.spellings_of` makes one from an eager run. Each trace that goes through `call` adds to it.
    """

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
    lines: dict[str, Line | None] = field(default_factory=dict)
    # By module and attribute: each cached length as it was before the model ran, to make its table anew.
    counters: dict[tuple[str, str], int | None] = field(default_factory=dict)
    # What held at each `if` on sizes in the latest trace, and its line.
    conditions: dict[Any, Line] = field(default_factory=dict)
    # The line that made each node of the latest export, by the node's name.
    node_lines: dict[str, Line] = field(default_factory=dict)
    # Whether a trace takes the bounds of slices to keep their signs. That is tried only if it must be.
    assumes_signs: bool = False
    # By name. Only for a model that is traced right away, since they go stale.
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    # A mended method may call another, and only the outermost call applies the mending.
    _active: ClassVar[bool] = False

    def note(self, frame: FrameType, seen: set[CodeType]) -> None:
        """Record what the code of an eager run's frame needs mended, and add that code to `seen`."""
        if frame.f_code in seen:
            return
        seen.add(frame.f_code)

        module_name = frame.f_globals["__name__"]
        self.running.add(module_name)
        if names_types(frame.f_code):
            self.naming_types.add(module_name)
        if converts_numbers(frame.f_code):
            self.converting.add(module_name)

    def tracing(self, trace: Callable[[], Traced]) -> Traced:
        """Return `trace()`. If it meets a branch that it cannot decide, try it again with `assumes_signs`."""
        try:
            return trace()
        except Exception as error:  # The exporter wraps the cause in errors of its own.
            if self.assumes_signs or GuardOnDataDependentSymNode.__name__ not in root_cause(error):
                raise
        self.assumes_signs = True
        return trace()

    def call(self, model: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function`, which runs `model` or a part of it. During an export, mend its spellings."""
        # torch.export's strict mode reads bytecode, and cannot follow any of this.
        if torch.compiler.is_dynamo_compiling() or Spellings._active or not torch.compiler.is_exporting():
            return function(*args, **kwargs)
        with self._applied(model):
            result = function(*args, **kwargs)
        if any(isinstance(leaf, Complex) for leaf in tree_leaves(result)):
            return tree_map(native, result)
        return result

    @contextmanager
    def _applied(self, model: nn.Module) -> Iterator[None]:
        """Apply every kind of mending for the length of the block."""
        # A type that the weights have is meant, and stays.
        weight_dtypes = {weight.dtype for weight in model.parameters()}
        unwanted_dtypes = [dtype for dtype in (torch.bfloat16, torch.float64) if dtype not in weight_dtypes]
        Spellings._active = True
        try:
            with (
                fresh_caches(model, self.running, self._note_mend),
                symbolic_numbers(self.converting - self.naming_types, self.running, self._note_mend),
                watching_sizes(partial(self._note_line, FIXES_A_SIZE)),
                ExportableOperators(unwanted_dtypes, self._note_mend),
                SignedSlices() if self.assumes_signs else nullcontext(),
                StoredConditions(model, self.buffers, self._note_mend),
                self._noting_conditions(),
                _CallWatcher(self._note_line),
            ):
                for (path, name), value in self.counters.items():
                    setattr(model.get_submodule(path), name, value)
                yield
        finally:
            Spellings._active = False

    def _noting_conditions(self) -> AbstractContextManager[object]:
        """Return a context in which each `if` on sizes in the model's code is added to `conditions`."""
        original_bool = torch.SymBool.__bool__
        self.conditions = {}

        def noting(condition: Any) -> bool:
            formula = condition.node.expr
            holds = original_bool(condition)
            # One frame up is the code that tests the condition.
            frame = sys._getframe(1)
            if is_models_code(frame):
                line = frame.f_code.co_filename, frame.f_lineno
                self.conditions.setdefault(formula if holds else ~formula, line)
            return holds

        return mock.patch.object(torch.SymBool, "__bool__", noting)

    def _note_mend(self, what: str) -> None:
        if what in self.mended:
            return
        if place := _models_line():
            file, line = place
            self.mended[what] = f"{Path(file).name}, line {line}"

    def _note_line(self, name: str) -> None:
        if name not in self.lines:
            self.lines[name] = _models_line()


class _CallWatcher(TorchFunctionMode):
    """Hands the name of each torch function that is called to a callback."""

    def __init__(self, on_call: Callable[[str], None]) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._on_call(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})


def _models_line() -> Line | None:
    """Return the file and line of the innermost frame on the stack that runs the model's code."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_models_code(frame):
            return frame.f_code.co_filename, line
    return None


class MendedMethod:
    """Takes the place of a module's method. Outside an export it is that method."""

    def __init__(self, model: nn.Module, owner: nn.Module, name: str, spellings: Spellings) -> None:
        self._model = model
        self._owner = owner
        self.__name__ = name
        self._spellings = spellings
        self._instance_method = vars(owner).get(name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Return the original method: the one that was set on the instance, or else that of its class."""
        return self._instance_method or getattr(type(self._owner), self.__name__).__get__(self._owner)

    @property
    def __code__(self) -> CodeType:
        """Return the code of the class's method, which torch.export reads."""
        return getattr(type(self._owner), self.__name__).__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._spellings.call(self._model, partial(self.__wrapped__, *args, **kwargs))
