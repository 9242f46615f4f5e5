"""Recognises RoPE's tables in a running model by their values, whichever code made them.

Two factors whose squares add up to a constant are a cos and a sin, whether a module, a method, a function
or a buffer made them. So are the parts of a complex factor of constant modulus, and a stack of rotation
matrices. A sine that is only added, as for a time step, is none of these.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rope_export.graphs.quiet import quiet_exporter

ELEMENTWISE = ("mul", "mul_", "addcmul", "addcmul_", "RotaryEmbedding")
MATRIX_PRODUCTS = ("bmm",)
# The factors among which a table's partner is looked for.
RECENT = 12


@dataclass(frozen=True)
class EagerTable:
    values: Tensor
    # What it would hold if no angle turned anything.
    unrotated: Tensor

    @property
    def reach(self) -> float:
        return float((self.values - self.unrotated).abs().max())


class TableFinder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tables: list[EagerTable] = []
        self._recent: deque[Tensor] = deque(maxlen=RECENT)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator_name(func) in (*ELEMENTWISE, *MATRIX_PRODUCTS):
            for factor in args:
                if _may_be_table(factor) and not any(
                    is_same_tensor(factor, table.values) for table in self.tables
                ):
                    self.tables += (
                        _matrices(factor) if operator_name(func) in MATRIX_PRODUCTS else self._paired(factor)
                    )
        return func(*args, **kwargs or {})

    def _paired(self, factor: Tensor) -> Iterator[EagerTable]:
        if factor.is_complex():
            if _turns(factor.real, factor.imag):
                yield EagerTable(factor.clone(), factor.abs().to(factor.dtype))
            return
        partner = next((tensor for tensor in self._recent if _turns(tensor, factor)), None)
        if partner is None:
            self._recent.append(factor)
            return
        # The slowest pairs hardly turn, so their cos is near the amplitude and their sin near 0.
        sin, cos = sorted((partner, factor), key=lambda table: float(table.float().mean()))
        yield EagerTable(cos.clone(), torch.hypot(cos.float(), sin.float()).to(cos.dtype))
        yield EagerTable(sin.clone(), torch.zeros_like(sin))


def operator_name(func: Any) -> str:
    return func.overloadpacket.__name__


def is_same_tensor(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(a, b)


def _may_be_table(factor: object) -> bool:
    if not isinstance(factor, Tensor) or isinstance(factor, nn.Parameter):
        return False
    return factor.dim() > 1 and (factor.is_floating_point() or factor.is_complex())


def _tolerance(values: Tensor) -> float:
    """Tables may have passed through a half type on their way."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(values, values.to(dtype).to(values.dtype)):
            return 2 * torch.finfo(dtype).eps
    return 1e-5


def _turns(a: Tensor, b: Tensor) -> bool:
    """Whether they are a cos and a sin, in either order, of several angles besides right ones."""
    if a.shape != b.shape or a.dtype != b.dtype or not a.numel():
        return False
    modulus = torch.hypot(a.float(), b.float())
    used = modulus > 0
    if not used.any() or modulus[used].min() < (1 - _tolerance(a)) * modulus.max():
        return False
    return torch.atan2(b.float(), a.float())[used & (a * b != 0)].unique().numel() > 3


def _matrices(factor: Tensor) -> Iterator[EagerTable]:
    if factor.is_complex() or factor.shape[-1] != factor.shape[-2] or factor.shape[-1] % 2:
        return
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype).expand_as(factor)
    square = factor @ factor.mT
    scale = float(square.max())
    if (
        torch.allclose(square, scale * identity, 0, scale * _tolerance(factor))
        and not (factor == factor[0]).all()
    ):
        yield EagerTable(factor.clone(), scale**0.5 * identity)


def tables_in(run: Callable[[], object]) -> list[EagerTable]:
    with quiet_exporter(), torch.no_grad(), TableFinder() as finder:
        run()
    return finder.tables
