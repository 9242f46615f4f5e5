"""transformers' modeling code on private namespaces, in which a patch is hidden from other threads."""

import functools
import sys
from types import CellType, FunctionType
from typing import Any

from torch import nn

Namespace = dict[str, Any]


class PrivateCode:
    """Holds a copy of each modeling module's globals, with functions and classes that look names up there."""

    def __init__(self) -> None:
        self.namespaces: dict[str, Namespace] = {}
        self._functions: dict[FunctionType, FunctionType] = {}
        self._classes: dict[type, type] = {}

    def namespace_of(self, kind: type) -> Namespace:
        name = kind.__module__
        if name not in self.namespaces:
            namespace = self.namespaces[name] = dict(vars(sys.modules[name]))
            for key, value in list(namespace.items()):
                if type(value) is dict and not key.startswith("__"):
                    # A model may choose the class of each layer from a table.
                    namespace[key] = {label: self._private(each, name) for label, each in value.items()}
                else:
                    namespace[key] = self._private(value, name)
        return self.namespaces[name]

    def _private(self, value: Any, module_name: str) -> Any:
        """Return the copy of a function or a layer's class that this module defines, or else the value."""
        if isinstance(value, FunctionType) and value.__module__ == module_name:
            return self._rebound(value)
        if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == module_name:
            return self.class_for(value)
        return value

    def class_for(self, kind: type) -> type:
        """Return a subclass of the same name, whose methods use the private namespace."""
        self.namespace_of(kind)
        if kind in self._classes.values():
            return kind
        if kind not in self._classes:
            bases = [base for base in reversed(kind.__mro__) if _is_model_code(base)]
            members = {name: member for base in bases for name, member in vars(base).items()}
            methods = {
                name: self._rebound(member)
                for name, member in members.items()
                if isinstance(member, FunctionType)
            }
            self._classes[kind] = type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})
        return self._classes[kind]

    def adopt(self, model: nn.Module) -> None:
        """Give private classes to the layers that the model borrows from other modeling modules."""
        for module in model.modules():
            if _is_model_code(type(module)):
                module.__class__ = self.class_for(type(module))

    def _rebound(self, function: FunctionType) -> FunctionType:
        """Copy a function onto the private namespace. A decorator holds the real one in its closure."""
        if function in self._functions:
            return self._functions[function]
        namespace = self.namespaces.get(function.__globals__.get("__name__", ""), function.__globals__)
        own_cells = function.__closure__ or ()
        cells = tuple(CellType() if _holds_function(cell) else cell for cell in own_cells)
        copy = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._functions[function] = functools.wraps(function)(copy)  # type: ignore[assignment]
        # The cells are filled last, since a function may refer to itself.
        for own, cell in zip(own_cells, cells, strict=True):
            if cell is not own:
                cell.cell_contents = self._rebound(own.cell_contents)
        return copy


def _is_model_code(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def _holds_function(cell: CellType) -> bool:
    try:
        return isinstance(cell.cell_contents, FunctionType)
    except ValueError:  # The variable has no value.
        return False
