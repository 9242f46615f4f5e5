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
        return (
            self.module
            if self.module and self.name == "forward"
            else f"{self.module or ''}.{self.name}".lstrip(".")
        )


def table_origins(model: nn.Module, arrays: Arrays, tables: Sequence[EagerTable]) -> list[TableOrigin]:
    """Run the model on `arrays`, and return what gave it these tables. Raises whatever the model does."""
    numbers = [_numbers(table.values) for table in tables]
    samples = [own[:: max(1, len(own) // SAMPLES)] for own in numbers]
    spare = spare_copy(model)
    paths = {module: path for path, module in spare.named_modules()}
    # The depth of each call that returned tables. One that passes them on takes the place of those inside it.
    returned: list[tuple[int, TableOrigin]] = []
    depth = 0

    def watch(frame: FrameType, event: str, value: Any) -> None:
        nonlocal depth
        if event == "call":
            depth += 1
            return
        depth -= 1
        if not (frame.f_code.co_name.isidentifier() and _are_tables(value, samples)):
            # No outer call can take the place of the calls inside this one any more.
            returned[:] = [(at if at <= depth else -1, origin) for at, origin in returned]
            return
        outer = _origin(frame, paths)
        inner = []
        while returned and returned[-1][0] > depth:
            inner.append(returned.pop()[1])
        # A method of a module of its own says more than a wrapper or the model's method around it.
        in_submodules = [origin for origin in inner if origin.module and origin.module != outer.module]
        returned.extend((depth, origin) for origin in in_submodules or [outer])

    run_watched(spare, arrays, watch)
    return list(dict.fromkeys(origin for _, origin in returned)) or list(_stored(model, samples))


def _origin(frame: FrameType, paths: Mapping[nn.Module, str]) -> TableOrigin:
    owner = frame.f_locals.get("self")
    name = frame.f_code.co_name
    if isinstance(owner, nn.Module) and owner in paths and hasattr(type(owner), name):
        kind = type(owner).__name__
        return TableOrigin(
            paths[owner], name, kind if name == "forward" else f"{kind}.{name}", is_method=True
        )
    return TableOrigin(None, name, f"the function {name}")


def _stored(model: nn.Module, samples: Sequence[Tensor]) -> Iterator[TableOrigin]:
    for path, module in model.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            if isinstance(value, Tensor) and _are_tables(value, samples):
                yield TableOrigin(path, name, "a stored table")


def _numbers(table: Tensor) -> Tensor:
    """In bf16, which tables may be rounded to on their way."""
    table = torch.view_as_real(table.resolve_conj()) if table.is_complex() else table
    return table.detach().bfloat16().float().flatten()


def _are_tables(value: Any, samples: Sequence[Tensor]) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if (
        not samples
        or not tensors
        or not all(
            tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()) for tensor in tensors
        )
    ):
        return False
    numbers = torch.cat([_numbers(tensor) for tensor in tensors])
    is_bounded = numbers.abs().max() <= 1.01 * max(sample.abs().max() for sample in samples)
    return bool(is_bounded) and any(torch.isin(sample, numbers).all() for sample in samples)
