"""A way in which a file's RoPE is not the model's, before it is known in which layers."""

from dataclasses import dataclass

import onnx_ir as ir

from rope_export.core.codes import ROPE_UNREADABLE, UNTESTED_RANGE, Code


@dataclass(frozen=True)
class Difference:
    code: Code
    # It follows "layers 0 to 31: ".
    text: str
    # Whether weights that were reordered or scaled to suit would make it right.
    excusable: bool = False
    node: ir.Node | None = None

    @property
    def is_gap(self) -> bool:
        """Whether it says only that something could not be compared."""
        return self.code in (ROPE_UNREADABLE, UNTESTED_RANGE)
