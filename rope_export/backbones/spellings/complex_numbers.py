"""Complex tensors as pairs of real ones. The exporter lacks most operators on complex tensors."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

# These treat both parts alike.
LINEAR = frozenset(
    """__add__ __getitem__ __sub__ add broadcast_to cat chunk clone concat contiguous detach embedding expand
    expand_as flatten flip gather index_select movedim narrow neg permute repeat repeat_interleave reshape
    resolve_conj select split squeeze stack sub sum tile transpose unbind unflatten unsqueeze view
    view_as""".split()  # noqa: SIM905
)
PRODUCTS = ("mul", "multiply", "__mul__", "__rmul__")
# A stored tensor stays as it is through these, since a model may assign the result back to its buffer.
KEEP_NATIVE = ("to", "type_as", "__get__", "size", "dim", "is_complex", "is_floating_point")


class Complex:
    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real = real
        self.imag = imag

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_real_parts(func, args, kwargs or {})

    @property
    def dtype(self) -> torch.dtype:
        return torch.complex64

    def is_complex(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device", "size", "dim", "numel"):
            return getattr(self.real, name)
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, getattr(Tensor, name))

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return with_real_parts(func, (self, *args), kwargs)

    def __getitem__(self, index: Any) -> Any:
        return Complex(self.real[index], self.imag[index])

    def __len__(self) -> int:
        return len(self.real)

    __add__ = partialmethod(_call, Tensor.__add__)
    __radd__ = partialmethod(_call, Tensor.__add__)
    __mul__ = partialmethod(_call, Tensor.__mul__)
    __rmul__ = partialmethod(_call, Tensor.__mul__)
    __sub__ = partialmethod(_call, Tensor.__sub__)
    __rsub__ = partialmethod(_call, Tensor.__rsub__)
    __neg__ = partialmethod(_call, Tensor.neg)
    __truediv__ = partialmethod(_call, Tensor.__truediv__)


def native(value: Any) -> Any:
    # torch.complex would be turned into a pair again.
    return torch.ops.aten.complex.default(value.real, value.imag) if isinstance(value, Complex) else value


def involves_complex(name: str, arguments: list[Any]) -> bool:
    if name in ("polar", "complex", "view_as_complex") or any(
        isinstance(x, Complex | complex) for x in arguments
    ):
        return True
    return name not in KEEP_NATIVE and any(isinstance(x, Tensor) and x.is_complex() for x in arguments)


def with_real_parts(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    args, kwargs = tree_map(_as_pair, (args, kwargs))
    given = [*args, *kwargs.values()]
    x = given[0]
    match name:
        case "polar":
            return Complex(x * given[1].cos(), x * given[1].sin())
        case "complex":
            return Complex(*given)
        case "view_as_complex":
            return Complex(*x.unbind(-1))
        case "view_as_real":
            return torch.stack([x.real, x.imag], -1)
        case "real" | "imag":
            return getattr(x, name)
        case "conj":
            return Complex(x.real, -x.imag)
        case "exp":
            return Complex(x.real.exp() * x.imag.cos(), x.real.exp() * x.imag.sin())
        case "to" | "type_as" | "cfloat" | "cdouble" if isinstance(x, Complex) and not any(
            getattr(each, "dtype", each).is_floating_point
            for each in given[1:]
            if isinstance(each, Tensor | torch.dtype)
        ):
            return x
    if name in PRODUCTS:
        return _product(*given)
    # A real term would be counted in both parts.
    mixes = name.strip("_") in ("add", "sub", "cat", "concat", "stack") and not all(
        isinstance(each, Complex) for each in (x if isinstance(x, list | tuple) else given[:2])
    )
    if name not in LINEAR or mixes or any(isinstance(leave, complex) for leave in tree_leaves(given)):
        args, kwargs = tree_map(native, (args, kwargs))
        return func(*args, **kwargs)

    def on(part: str) -> Any:
        own, named = tree_map(
            lambda each: getattr(each, part) if isinstance(each, Complex) else each, (args, kwargs)
        )
        return func(*own, **named)

    return tree_map(Complex, on("real"), on("imag"))


def _as_pair(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_complex():
        return Complex(*torch.view_as_real(value).float().unbind(-1))
    return value


def _product(a: Any, b: Any) -> Complex:
    if not isinstance(a, Complex | complex):
        return Complex(a * b.real, a * b.imag)
    if not isinstance(b, Complex | complex):
        return _product(b, a)
    parts: Any = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
    return Complex(*parts)
