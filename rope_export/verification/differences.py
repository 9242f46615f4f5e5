"""A way in which a file's RoPE or attention is not the model's, before it is known in which layers."""

from dataclasses import dataclass

import onnx_ir as ir

from rope_export.detect.attention.scores import Setting
from rope_export.verdict.codes import ATTENTION_UNREADABLE, ROPE_UNREADABLE, UNTESTED_RANGE, Code


@dataclass(frozen=True)
class Difference:
    code: Code
    # A report puts this after the place, as in "layers 0 to 31: ".
    text: str
    # Whether weights that were reordered or scaled to suit would make it right.
    excusable: bool = False
    node: ir.Node | None = None
    setting: Setting | None = None
    # Whether it shows with q at zero too, so that no fault in the RoPE can be its cause.
    is_beside_scores: bool = False

    @property
    def is_gap(self) -> bool:
        """Whether it says only that something could not be compared."""
        return self.code in (ROPE_UNREADABLE, ATTENTION_UNREADABLE, UNTESTED_RANGE)
