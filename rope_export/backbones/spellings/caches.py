"""Tables that a model keeps between calls are made anew in a trace, and the trace leaves none behind."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rope_export.backbones.spellings.sizes import SYMBOLIC

DICTS = (dict, OrderedDict)
TORCHS_OWN = frozenset(vars(nn.Module()))


class _BySymbols(OrderedDict[Any, Any]):
    """A symbolic size has no hash, so a key that holds one goes by its formula."""

    def __init__(self, entries: dict[Any, Any], told: Callable[[str], None]) -> None:
        self._told = told
        super().__init__(entries)

    def _key(self, key: Any) -> Any:
        if not any(isinstance(leave, SYMBOLIC) for leave in tree_leaves(key)):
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

    def move_to_end(self, key: Any, last: bool = True) -> None:
        super().move_to_end(self._key(key), last)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(self._key(key), default)


@contextmanager
def fresh_caches(model: nn.Module, running: Iterable[str], told: Callable[[str], None]) -> Iterator[None]:
    """`running` names the Python modules whose code runs."""
    with ExitStack() as stack:
        names = set(running)
        helpers = [each for module in model.modules() for each in vars(module).values()]
        holders = [*model.modules(), *(helper for helper in helpers if _is_plain_object(helper, names))]
        for holder in holders:
            # This also undoes whatever the trace assigns to it.
            stack.enter_context(mock.patch.dict(vars(holder)))
            for name, value in list(vars(holder).items()):
                if type(value) in DICTS and name not in TORCHS_OWN and (not value or _holds_tensors(value)):
                    vars(holder)[name] = _BySymbols(value, told)
        classes = {kind for each in holders for kind in type(each).__mro__ if kind.__module__ in names}
        for owner in (*classes, *(sys.modules[name] for name in names)):
            for name, value in list(vars(owner).items()):
                function: Any = value.__func__ if isinstance(value, staticmethod | classmethod) else value
                if type(value) in DICTS and not name.startswith("__") and _holds_tensors(value):
                    stack.enter_context(mock.patch.object(owner, name, _BySymbols(value, told)))
                elif hasattr(type(function), "cache_clear") and not value.__module__.startswith(
                    "transformers."
                ):
                    bare = function.__wrapped__
                    stack.enter_context(
                        mock.patch.object(owner, name, bare if function is value else type(value)(bare))
                    )
        yield


def _is_plain_object(value: object, running: set[str]) -> bool:
    """As CroCo's PositionGetter. transformers' configs are no caches."""
    module = type(value).__module__
    return module in running and hasattr(value, "__dict__") and not module.startswith("transformers.")


def _holds_tensors(entries: dict[Any, Any]) -> bool:
    return any(isinstance(leave, Tensor) for leave in tree_leaves(next(iter(entries.values()), None)))
