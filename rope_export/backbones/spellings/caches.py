"""Tables that a model keeps between calls are made anew in a trace, and the trace leaves none behind."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rope_export.backbones.spellings.sizes import SYMBOLIC

TORCHS_OWN = frozenset(vars(nn.Module()))


class _BySymbols(dict[Any, Any]):
    """A symbolic size has no hash, so a key that holds one goes by its formula."""

    def __init__(self, entries: dict[Any, Any], told: Callable[[str], None]) -> None:
        super().__init__(entries)
        self._told = told

    def _key(self, key: Any) -> Any:
        if not any(isinstance(each, SYMBOLIC) for each in tree_leaves(key)):
            return key
        self._told("tables that were cached by a size are computed")
        return repr(key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._key(key))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(self._key(key), default)


@contextmanager
def fresh_caches(model: nn.Module, running: Iterable[str], told: Callable[[str], None]) -> Iterator[None]:
    """`running` names the Python modules whose code runs."""
    with ExitStack() as stack:
        for module in model.modules():
            # This also undoes whatever the trace assigns to the module.
            stack.enter_context(mock.patch.dict(vars(module)))
            for name, value in list(vars(module).items()):
                if type(value) is dict and name not in TORCHS_OWN and (not value or _holds_tensors(value)):
                    vars(module)[name] = _BySymbols(value, told)
        names = set(running)
        classes = {
            kind for each in model.modules() for kind in type(each).__mro__ if kind.__module__ in names
        }
        for owner in (*classes, *(sys.modules[name] for name in names)):
            for name, value in list(vars(owner).items()):
                if type(value) is dict and not name.startswith("__") and _holds_tensors(value):
                    stack.enter_context(mock.patch.object(owner, name, _BySymbols(value, told)))
                elif hasattr(type(value), "cache_clear") and not value.__module__.startswith("transformers."):
                    stack.enter_context(mock.patch.object(owner, name, value.__wrapped__))
        yield


def _holds_tensors(entries: dict[Any, Any]) -> bool:
    return any(isinstance(each, Tensor) for each in tree_leaves(next(iter(entries.values()), None)))
