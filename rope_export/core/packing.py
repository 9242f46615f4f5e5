"""Packs q and k as `[batch, tokens, heads * head_dim]`, and back. Everything else has the heads first."""

from dataclasses import dataclass, replace

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.sizes import Size


@dataclass(frozen=True)
class Packing:
    """The numbers of heads that a packed graph is built for."""

    heads: int
    kv_heads: int

    def fitted(self, size: Size) -> Size:
        return replace(size, heads=self.heads, kv_heads=self.kv_heads)

    def packed(self, arrays: Arrays) -> Arrays:
        """Pack the arrays that have heads, and pass on the others."""
        return {name: _pack(x) if x.ndim == 4 else x for name, x in arrays.items()}

    def unpacked(self, outputs: Arrays) -> Arrays:
        """Put the heads first. An output of a wrong shape stays as it is, for the comparison to say so."""
        head_counts = {"q_rot": self.heads, "k_rot": self.kv_heads}
        unpacked = dict(outputs)
        for name, x in outputs.items():
            if x.ndim == 3 and x.size and x.shape[2] % head_counts[name] == 0:
                batch, tokens, _ = x.shape
                unpacked[name] = x.reshape(batch, tokens, head_counts[name], -1).swapaxes(1, 2)
        return unpacked


def _pack(x: np.ndarray) -> np.ndarray:
    batch, _, tokens, _ = x.shape
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(batch, tokens, -1)
