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
# A table's partner is looked for among this many of the latest factors.
RECENT = 12
# A cos and a sin must show at least this many distinct angles that are not right ones.
MIN_ANGLES = 4


@dataclass(frozen=True)
class EagerTable:
    """A table of RoPE, as a running model multiplied by it."""

    values: Tensor
    # What it would hold if no angle turned anything.
    unrotated: Tensor

    @property
    def reach(self) -> float:
        """Return how far the table is, at most, from one that rotates nothing."""
        return float((self.values - self.unrotated).abs().max())


class TableFinder(TorchDispatchMode):
    """Collects in `tables` each distinct table of RoPE among the factors of the products that it sees."""

    def __init__(self) -> None:
        super().__init__()
        self.tables: list[EagerTable] = []
        self._recent: deque[Tensor] = deque(maxlen=RECENT)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func)
        if name in ELEMENTWISE or name in MATRIX_PRODUCTS:
            for factor in args:
                if _may_be_table(factor) and not self._is_known(factor):
                    self.tables += _matrices(factor) if name in MATRIX_PRODUCTS else self._paired(factor)
        return func(*args, **kwargs or {})

    def _is_known(self, factor: Tensor) -> bool:
        return any(is_same_tensor(factor, table.values) for table in self.tables)

    def _paired(self, factor: Tensor) -> Iterator[EagerTable]:
        """Yield the factor if it is a complex table, or it and a recent one if they are a cos and a sin."""
        if factor.is_complex():
            if _are_cos_and_sin(factor.real, factor.imag):
                yield EagerTable(factor.clone(), factor.abs().to(factor.dtype))
            return

        partner = next((tensor for tensor in self._recent if _are_cos_and_sin(tensor, factor)), None)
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
    """Return the relative error to allow. Tables may have passed through a half type on their way."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(values, values.to(dtype).to(values.dtype)):
            return 2 * torch.finfo(dtype).eps
    return 1e-5


def _are_cos_and_sin(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors are a cos and a sin, in either order, of several angles besides right ones."""
    if a.shape != b.shape or a.dtype != b.dtype or not a.numel():
        return False
    modulus = torch.hypot(a.float(), b.float())
    used = modulus > 0
    if not used.any() or modulus[used].min() < (1 - _tolerance(a)) * modulus.max():
        return False

    angles = torch.atan2(b.float(), a.float())
    is_oblique = used & (a * b != 0)
    return angles[is_oblique].unique().numel() >= MIN_ANGLES


def _matrices(factor: Tensor) -> Iterator[EagerTable]:
    """Yield the factor if it is a stack of rotation matrices, perhaps scaled, that are not all the same."""
    if factor.is_complex() or factor.shape[-1] != factor.shape[-2] or factor.shape[-1] % 2:
        return
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype).expand_as(factor)
    square = factor @ factor.mT
    scale = float(square.max())
    is_orthogonal = torch.allclose(square, scale * identity, rtol=0, atol=scale * _tolerance(factor))
    if is_orthogonal and not (factor == factor[0]).all():
        yield EagerTable(factor.clone(), scale**0.5 * identity)


def tables_in(run: Callable[[], object]) -> list[EagerTable]:
    """Call `run`, and return the tables of RoPE that it multiplied by."""
    with quiet_exporter(), torch.no_grad(), TableFinder() as finder:
        run()
    return finder.tables
