"""Computes with complex tensors as pairs of real ones. The exporter lacks most complex operators."""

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
# These are linear only if every term is complex. A real term would be counted in both parts.
COMBINING = ("add", "sub", "cat", "concat", "stack")
MAKING_COMPLEX = ("polar", "complex", "view_as_complex")
PRODUCTS = ("mul", "multiply", "__mul__", "__rmul__")
# A stored tensor stays as it is through these, since a model may assign the result back to its buffer.
KEEP_NATIVE = ("to", "type_as", "__get__", "size", "dim", "is_complex", "is_floating_point")


class Complex:
    """Stands in for a complex tensor during a trace, and holds its two parts as real tensors."""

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
    """Turn a `Complex` back into a complex tensor. Return any other value as it is."""
    # torch.complex would be turned into a pair again.
    return torch.ops.aten.complex.default(value.real, value.imag) if isinstance(value, Complex) else value


def involves_complex(name: str, arguments: list[Any]) -> bool:
    """Tell whether a call of the torch function `name` must go through `with_real_parts`."""
    if name in MAKING_COMPLEX:
        return True
    if any(isinstance(x, Complex | complex) for x in arguments):
        return True
    return name not in KEEP_NATIVE and any(isinstance(x, Tensor) and x.is_complex() for x in arguments)


def with_real_parts(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute a torch function of complex values from their real and imaginary parts.

    A function that has no such form here is called with complex tensors after all.
    """
    name = getattr(func, "__name__", "")
    args, kwargs = tree_map(_as_pair, (args, kwargs))
    operands = [*args, *kwargs.values()]
    x = operands[0]
    match name:
        case "polar":
            angle = operands[1]
            return Complex(x * angle.cos(), x * angle.sin())
        case "complex":
            return Complex(*operands)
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
        case "to" | "type_as" | "cfloat" | "cdouble":
            if isinstance(x, Complex) and not _names_real_type(operands[1:]):
                return x

    if name in PRODUCTS:
        return _product(*operands)
    if not _treats_parts_alike(name, operands):
        args, kwargs = tree_map(native, (args, kwargs))
        return func(*args, **kwargs)

    real = _call_on_part("real", func, args, kwargs)
    imag = _call_on_part("imag", func, args, kwargs)
    return tree_map(Complex, real, imag)


def _names_real_type(cast_arguments: list[Any]) -> bool:
    """Tell whether a cast asks for a real floating-point type, by a dtype or by a tensor that has it."""
    return any(
        getattr(argument, "dtype", argument).is_floating_point
        for argument in cast_arguments
        if isinstance(argument, Tensor | torch.dtype)
    )


def _treats_parts_alike(name: str, operands: list[Any]) -> bool:
    """Tell whether a call can be made once on the real parts and once on the imaginary ones."""
    if name not in LINEAR:
        return False
    if name.strip("_") in COMBINING:
        terms = operands[0] if isinstance(operands[0], list | tuple) else operands[:2]
        if not all(isinstance(term, Complex) for term in terms):
            return False
    return not any(isinstance(leaf, complex) for leaf in tree_leaves(operands))


def _call_on_part(part: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` with the "real" or the "imag" part in place of each `Complex`."""

    def take_part(value: Any) -> Any:
        return getattr(value, part) if isinstance(value, Complex) else value

    args, kwargs = tree_map(take_part, (args, kwargs))
    return func(*args, **kwargs)


def _as_pair(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_complex():
        return Complex(*torch.view_as_real(value).float().unbind(-1))
    return value


def _product(a: Any, b: Any) -> Complex:
    if not isinstance(a, Complex | complex):
        return Complex(a * b.real, a * b.imag)
    if not isinstance(b, Complex | complex):
        return _product(b, a)
    real: Any = a.real * b.real - a.imag * b.imag
    imag: Any = a.real * b.imag + a.imag * b.real
    return Complex(real, imag)
