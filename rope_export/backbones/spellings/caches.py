"""Has a trace compute anew the tables that a model keeps between calls, and leave none behind."""

import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rope_export.backbones.spellings.sizes import SYMBOLIC, ReportMend

DICTS = (dict, OrderedDict)
# Every module has these attributes. Some are dicts, such as its hooks, but none is a cache.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class _BySymbols(OrderedDict[Any, Any]):
    """A dict whose keys may hold symbolic sizes. Those have no hash, so such a key goes by its formula."""

    def __init__(self, entries: dict[Any, Any], report: ReportMend) -> None:
        self._report = report
        super().__init__(entries)

    def _key(self, key: Any) -> Any:
        if not any(isinstance(leaf, SYMBOLIC) for leaf in tree_leaves(key)):
            return key
        self._report("tables that were cached by a size are computed")
        return repr(key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._key(key))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def move_to_end(self, key: Any, last: bool = True) -> None:
        super().move_to_end(self._key(key), last)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(self._key(key), default)


@contextmanager
def fresh_caches(model: nn.Module, running: Iterable[str], report: ReportMend) -> Iterator[None]:
    """Make the model's caches fit for a trace, and restore them afterwards.

    Args:
        running: The names of the Python modules whose code runs in the model.
        report: Is called whenever a cache is asked for a symbolic size.
    """
    module_names = set(running)
    with ExitStack() as stack:
        holders = _cache_holders(model, module_names)
        for holder in holders:
            _replace_instance_caches(holder, stack, report)

        classes: set[type] = set()
        for holder in holders:
            classes.update(base for base in type(holder).__mro__ if base.__module__ in module_names)
        python_modules = [sys.modules[name] for name in module_names]
        for owner in (*classes, *python_modules):
            _replace_shared_caches(owner, stack, report)
        yield


def _cache_holders(model: nn.Module, running: set[str]) -> list[object]:
    """Return the model's modules, and then the plain objects that they hold."""
    holders: list[object] = list(model.modules())
    for module in model.modules():
        holders += [value for value in vars(module).values() if _is_plain_object(value, running)]
    return holders


def _replace_instance_caches(holder: object, stack: ExitStack, report: ReportMend) -> None:
    """Replace each dict of an object that is empty or holds tensors, until `stack` closes."""
    attributes = vars(holder)
    # This also undoes whatever the trace assigns to the object.
    stack.enter_context(mock.patch.dict(attributes))
    for name, value in list(attributes.items()):
        if type(value) in DICTS and name not in MODULE_ATTRIBUTES and (not value or _holds_tensors(value)):
            attributes[name] = _BySymbols(value, report)


def _replace_shared_caches(owner: object, stack: ExitStack, report: ReportMend) -> None:
    """Replace the dicts of tensors and cached functions of a class or Python module, until `stack` closes."""
    for name, value in list(vars(owner).items()):
        function: Any = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if type(value) in DICTS and not name.startswith("__") and _holds_tensors(value):
            stack.enter_context(mock.patch.object(owner, name, _BySymbols(value, report)))
        elif hasattr(type(function), "cache_clear") and not value.__module__.startswith("transformers."):
            uncached = function.__wrapped__
            if function is not value:
                # A static method or a class method must stay one.
                uncached = type(value)(uncached)
            stack.enter_context(mock.patch.object(owner, name, uncached))


def _is_plain_object(value: object, running: set[str]) -> bool:
    """Tell whether a value is a helper from the model's code, such as CroCo's PositionGetter.

    transformers' objects do not count, since its configs are no caches.
    """
    module = type(value).__module__
    return module in running and hasattr(value, "__dict__") and not module.startswith("transformers.")


def _holds_tensors(entries: dict[Any, Any]) -> bool:
    """Tell whether the first entry has a tensor in it."""
    first = next(iter(entries.values()), None)
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(first))
