"""Finds where a model's RoPE is written, by running it: a module, a method, a function or a stored table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import spare_copy
from rope_export.backbones.recognition.by_value import EagerTable
from rope_export.backbones.spellings.survey import run_watched
from rope_export.core.dtypes import Arrays

# Of each table's values, this many are looked for.
SAMPLES = 64
# Tables hold no value larger than their samples' largest, but for this factor.
BOUND_SLACK = 1.01
# A call at this depth is final: no outer call can take its place.
FINAL = -1


@dataclass(frozen=True)
class TableOrigin:
    """What hands cos and sin to the attention layers."""

    # The path of a module in the model, and its method or attribute. A free function has no module.
    module: str | None
    name: str
    # Such as "RotaryEmbeddingCat.get_embed".
    label: str
    is_method: bool = False

    @property
    def path(self) -> str:
        """Return the dotted path in the model. A module's `forward` goes by the module alone."""
        if self.module and self.name == "forward":
            return self.module
        return f"{self.module or ''}.{self.name}".lstrip(".")


def table_origins(model: nn.Module, arrays: Arrays, tables: Sequence[EagerTable]) -> list[TableOrigin]:
    """Run the model on `arrays`, and return what gave it these tables. Raises whatever the model does."""
    samples = [_sample(table.values) for table in tables]
    spare = spare_copy(model)
    tracker = _ReturnTracker(spare, samples)
    run_watched(spare, arrays, tracker.watch)
    return tracker.origins() or list(_stored(model, samples))


class _ReturnTracker:
    """Follows a run's calls, and keeps those that returned tables.

    A call that passes tables on takes the place of the calls inside it.
    """

    def __init__(self, model: nn.Module, samples: Sequence[Tensor]) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._samples = samples
        self._depth = 0
        # Each call that returned tables is kept with its depth.
        self._returns: list[tuple[int, TableOrigin]] = []

    def origins(self) -> list[TableOrigin]:
        return list(dict.fromkeys(origin for _, origin in self._returns))

    def watch(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            self._depth += 1
            return
        self._depth -= 1
        # A lambda or a comprehension has no name to report.
        if frame.f_code.co_name.isidentifier() and _are_tables(value, self._samples):
            self._replace_inner_calls(_origin(frame, self._paths))
        else:
            self._finalise_inner_calls()

    def _replace_inner_calls(self, outer: TableOrigin) -> None:
        inner = []
        while self._returns and self._returns[-1][0] > self._depth:
            _, origin = self._returns.pop()
            inner.append(origin)
        # A method of a module of its own says more than a wrapper or the model's method around it.
        in_submodules = [origin for origin in inner if origin.module and origin.module != outer.module]
        self._returns.extend((self._depth, origin) for origin in in_submodules or [outer])

    def _finalise_inner_calls(self) -> None:
        self._returns = [
            (depth if depth <= self._depth else FINAL, origin) for depth, origin in self._returns
        ]


def _origin(frame: FrameType, paths: Mapping[nn.Module, str]) -> TableOrigin:
    owner = frame.f_locals.get("self")
    name = frame.f_code.co_name
    if isinstance(owner, nn.Module) and owner in paths and hasattr(type(owner), name):
        class_name = type(owner).__name__
        label = class_name if name == "forward" else f"{class_name}.{name}"
        return TableOrigin(paths[owner], name, label, is_method=True)
    return TableOrigin(None, name, f"the function {name}")


def _stored(model: nn.Module, samples: Sequence[Tensor]) -> Iterator[TableOrigin]:
    """Yield each attribute or buffer of the model that holds tables."""
    for path, module in model.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            if isinstance(value, Tensor) and _are_tables(value, samples):
                yield TableOrigin(path, name, "a stored table")


def _sample(table: Tensor) -> Tensor:
    numbers = _numbers(table)
    return numbers[:: max(1, len(numbers) // SAMPLES)]


def _numbers(table: Tensor) -> Tensor:
    """Return a table's real numbers in a row, rounded to bf16 as tables may be on their way."""
    if table.is_complex():
        table = torch.view_as_real(table.resolve_conj())
    return table.detach().bfloat16().float().flatten()


def _are_tables(value: Any, samples: Sequence[Tensor]) -> bool:
    """Tell whether a tensor, or a sequence of them, holds all of one table's sample and nothing larger."""
    parts = value if isinstance(value, tuple | list) else [value]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if not samples or not tensors:
        return False
    if not all(tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()) for tensor in tensors):
        return False

    numbers = torch.cat([_numbers(tensor) for tensor in tensors])
    is_bounded = numbers.abs().max() <= BOUND_SLACK * max(sample.abs().max() for sample in samples)
    return bool(is_bounded) and any(torch.isin(sample, numbers).all() for sample in samples)
