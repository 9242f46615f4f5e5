"""Finds where a model's RoPE is written, by running it: a module, a method, a function or a stored table."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from rope_export.backbones.calling import call
from rope_export.backbones.copying import spare_copy
from rope_export.backbones.reference.weakening import Table, TableFinder
from rope_export.backbones.spellings.mending import Spellings, is_models_code
from rope_export.core.dtypes import Arrays
from rope_export.graphs.quiet import quiet_exporter

# Of each table's values, this many are looked for.
SAMPLES = 64


@dataclass(frozen=True)
class Origin:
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


@dataclass
class Found:
    spellings: Spellings = field(default_factory=Spellings)
    origins: list[Origin] = field(default_factory=list)
    rotates: bool = False
    # The name of each function that ran.
    functions: set[str] = field(default_factory=set)


def tables_in(run: Callable[[], object]) -> list[Table]:
    with quiet_exporter(), torch.no_grad(), TableFinder() as finder:
        run()
    return finder.tables


def tensors_for(model: nn.Module, arrays: Arrays) -> dict[str, Tensor]:
    """On the model's device, and in its type."""
    weight = next(model.parameters(), torch.zeros(0))
    return {
        name: torch.tensor(x, dtype=weight.dtype if x.dtype.kind == "f" else None, device=weight.device)
        for name, x in arrays.items()
    }


def find_rope(model: nn.Module, arrays: Arrays) -> Found:
    """Raises whatever the model does."""
    spare = spare_copy(model)
    tables = tables_in(lambda: call(spare, tensors_for(model, arrays)))
    samples = [_numbers(each.values) for each in tables]
    return watched_run(model, arrays, [each[:: max(1, len(each) // SAMPLES)] for each in samples])


def watched_run(model: nn.Module, arrays: Arrays, samples: Sequence[Tensor] = ()) -> Found:
    """The spellings and functions that a run meets, and the origins of the tables that `samples` are from."""
    found, spare, seen = Found(rotates=bool(samples)), spare_copy(model), set[CodeType]()
    paths = {module: path for path, module in spare.named_modules()}
    # The depth of each call that returned tables. One that passes them on takes the place of those inside it.
    returned: list[tuple[int, Origin]] = []
    depth = 0

    def watch(frame: FrameType, event: str, value: Any) -> None:
        nonlocal depth
        if event not in ("call", "return") or not is_models_code(frame):
            return
        found.spellings.note(frame, seen)
        depth += 1 if event == "call" else -1
        if event == "return" and frame.f_code.co_name.isidentifier() and _are_tables(value, samples):
            origin = _origin(frame, paths)
            inner = []
            while returned and returned[-1][0] > depth:
                inner.append(returned.pop()[1])
            # A method of a module of its own says more than a wrapper or the model's method around it.
            own = [each for each in inner if each.module and each.module != origin.module]
            returned.extend((depth, each) for each in own or [origin])
        elif event == "return":
            returned[:] = [(at if at <= depth else -1, each) for at, each in returned]

    with quiet_exporter(), torch.no_grad(), _profiled(watch):
        call(spare, tensors_for(model, arrays))
    found.spellings.counters = {
        (path, name): own
        for (path, module), ran in zip(model.named_modules(), spare.modules(), strict=False)
        for name, own in vars(module).items()
        if (own is None or type(own) is int) and type(now := vars(ran).get(name)) is int and now != own
    }
    found.functions = {code.co_name for code in seen}
    found.origins = list(dict.fromkeys(origin for _, origin in returned)) or list(_stored(model, samples))
    return found


@contextmanager
def _profiled(watch: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before)


def _origin(frame: FrameType, paths: Mapping[nn.Module, str]) -> Origin:
    owner, name = frame.f_locals.get("self"), frame.f_code.co_name
    if isinstance(owner, nn.Module) and owner in paths and hasattr(type(owner), name):
        kind = type(owner).__name__
        return Origin(paths[owner], name, kind if name == "forward" else f"{kind}.{name}", is_method=True)
    return Origin(None, name, f"the function {name}")


def _stored(model: nn.Module, samples: Sequence[Tensor]) -> Iterator[Origin]:
    for path, module in model.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            if isinstance(value, Tensor) and _are_tables(value, samples):
                yield Origin(path, name, "a stored table")


def _numbers(table: Tensor) -> Tensor:
    """In bf16, which tables may be rounded to on their way."""
    table = torch.view_as_real(table.resolve_conj()) if table.is_complex() else table
    return table.detach().bfloat16().float().flatten()


def _are_tables(value: Any, samples: Sequence[Tensor]) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    tensors = [each for each in parts if isinstance(each, Tensor)]
    if (
        not samples
        or not tensors
        or not all(each.numel() and (each.is_floating_point() or each.is_complex()) for each in tensors)
    ):
        return False
    numbers = torch.cat([_numbers(each) for each in tensors])
    is_bounded = numbers.abs().max() <= 1.01 * max(each.abs().max() for each in samples)
    return bool(is_bounded) and any(torch.isin(each, numbers).all() for each in samples)
