"""q and k as `[batch, tokens, heads * head_dim]`. Everything else here has the heads first."""

from dataclasses import dataclass, replace

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.sizes import Size


@dataclass(frozen=True)
class Packing:
    heads: int
    kv_heads: int

    def fitted(self, size: Size) -> Size:
        return replace(size, heads=self.heads, kv_heads=self.kv_heads)

    def packed(self, arrays: Arrays) -> Arrays:
        return {
            name: np.ascontiguousarray(x.swapaxes(1, 2)).reshape(len(x), x.shape[2], -1) if x.ndim == 4 else x
            for name, x in arrays.items()
        }

    def unpacked(self, outputs: Arrays) -> Arrays:
        """One of a wrong shape stays as it is, for the comparison to say so."""
        counts = {"q_rot": self.heads, "k_rot": self.kv_heads}
        return {
            name: x.reshape(*x.shape[:2], counts[name], -1).swapaxes(1, 2)
            if x.ndim == 3 and x.size and not x.shape[2] % counts[name]
            else x
            for name, x in outputs.items()
        }
