"""Copies transformers' modeling code onto private namespaces, where other threads do not see a patch."""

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

    def namespace_of(self, cls: type) -> Namespace:
        """Return the private copy of the globals of the module that defines this class."""
        module_name = cls.__module__
        if module_name in self.namespaces:
            return self.namespaces[module_name]

        namespace = dict(vars(sys.modules[module_name]))
        # It is registered first, since copying its functions and classes looks it up.
        self.namespaces[module_name] = namespace
        for name, value in list(namespace.items()):
            if type(value) is dict and not name.startswith("__"):
                # A model may choose the class of each layer from a table.
                namespace[name] = {key: self._private(entry, module_name) for key, entry in value.items()}
            else:
                namespace[name] = self._private(value, module_name)
        return namespace

    def _private(self, value: Any, module_name: str) -> Any:
        """Return the copy of a function or a layer's class that this module defines, or else the value."""
        if isinstance(value, FunctionType) and value.__module__ == module_name:
            return self._rebound(value)
        if isinstance(value, type) and issubclass(value, nn.Module) and value.__module__ == module_name:
            return self.class_for(value)
        return value

    def class_for(self, cls: type) -> type:
        """Return a subclass of the same name, whose methods use the private namespace."""
        # Making the namespace also makes the subclasses of the module's layers.
        self.namespace_of(cls)
        is_private_already = cls in self._classes.values()
        if is_private_already:
            return cls
        if cls not in self._classes:
            self._classes[cls] = self._private_subclass(cls)
        return self._classes[cls]

    def _private_subclass(self, cls: type) -> type:
        members: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if _is_model_code(base):
                members.update(vars(base))
        methods = {
            name: self._rebound(member)
            for name, member in members.items()
            if isinstance(member, FunctionType)
        }
        return type(cls.__name__, (cls,), methods | {"__module__": cls.__module__})

    def adopt(self, model: nn.Module) -> None:
        """Give private classes to the layers that the model borrows from other modeling modules."""
        for module in model.modules():
            if _is_model_code(type(module)):
                module.__class__ = self.class_for(type(module))

    def _rebound(self, function: FunctionType) -> FunctionType:
        """Copy a function onto the private namespace.

        The functions in its closure are copied too, since a decorator holds the real function there.
        """
        if function in self._functions:
            return self._functions[function]

        module_name = function.__globals__.get("__name__", "")
        namespace = self.namespaces.get(module_name, function.__globals__)
        original_cells = function.__closure__ or ()
        cells = tuple(CellType() if _holds_function(cell) else cell for cell in original_cells)
        copy = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._functions[function] = functools.wraps(function)(copy)  # type: ignore[assignment]

        # The cells are filled last, since a function may refer to itself.
        for original_cell, cell in zip(original_cells, cells, strict=True):
            if cell is not original_cell:
                cell.cell_contents = self._rebound(original_cell.cell_contents)
        return copy


def _is_model_code(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def _holds_function(cell: CellType) -> bool:
    try:
        return isinstance(cell.cell_contents, FunctionType)
    except ValueError:  # The variable has no value.
        return False
