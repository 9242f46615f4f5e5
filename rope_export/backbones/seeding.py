"""Seeded random numbers that leave torch's global generator, which all threads share, as it is."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class PrivateRandomness(TorchDispatchMode):
    """Hands a generator of its own to each random operator that this thread calls."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            overload = _with_generator(func)
            if overload is not None:
                return overload(*args, **kwargs | {"generator": self._generator})
        return func(*args, **kwargs)


def _with_generator(func: Any) -> Any:
    """Return the overload that takes the same arguments and a generator, or None if there is none."""

    def arguments(overload: Any) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in overload._schema.arguments}

    wanted = arguments(func) | {("generator", "Optional[Generator]")}
    for name in func.overloadpacket.overloads():
        overload = getattr(func.overloadpacket, name)
        if arguments(overload) == wanted:
            return overload
    return None
