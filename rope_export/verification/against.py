"""What a whole file is compared with: a model's RoPE, its eager form, both or neither."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rope_export.core.position_range import IMAGE_SIDE, PositionRange
from rope_export.onnx_files.interface.signature import Signature
from rope_export.sources.variant import Variant
from rope_export.verdict import obligations

if TYPE_CHECKING:
    from rope_export.backbones.reference.backbone import Backbone

UNDECLARED_ROPE = "the model does not say what its RoPE is"


@dataclass(frozen=True)
class Against:
    # The model's RoPEs, one for each type of layer.
    variants: Sequence[Variant] = ()
    # The model itself in PyTorch, if its weights are at hand.
    backbone: "Backbone | None" = None
    notes: Sequence[str] = ()
    # False where the file is a part of the model that rightly has no RoPE.
    has_rope: bool = True
    # Why the file is only loaded and not run, or "" if it is run.
    lacks_runs: str = ""

    def position_range(self, max_position: int | None) -> PositionRange | None:
        """Return the range to judge, or None if neither a model nor --max-position gives one."""
        if self.variants:
            # The layer types of a model share its context.
            shared_range = self.variants[0].position_range(max_position)
            if shared_range.is_stated:
                return shared_range
        if self.backbone:
            side = IMAGE_SIDE if self.backbone.inputs.grid else None
            return PositionRange.to_judge(max_position, self.backbone.context, side)
        if self.variants or max_position is not None:
            return PositionRange.to_judge(max_position, context=None)
        return None

    @property
    def lacks_rope(self) -> str:
        """Why no RoPE can be compared, or "" if one can."""
        if self.variants:
            return ""
        return UNDECLARED_ROPE if self.backbone else obligations.NO_MODEL

    @property
    def lacks_attention(self) -> str:
        """Why no attention layer can be compared, or "" if one can."""
        if self.variants and self.variants[0].upstream:
            return ""
        return self.lacks_rope or obligations.NO_CONFIG

    @property
    def lacks_outputs(self) -> str:
        """Why no outputs can be compared, or "" if they can."""
        if self.backbone:
            return ""
        if self.lacks_runs:
            return self.lacks_runs
        return obligations.NO_WEIGHTS if self.variants or not self.has_rope else obligations.NO_MODEL

    def takes_grids(self, signature: Signature) -> bool:
        """Tell whether sizes are grids. The model's inputs say so, or else the file's."""
        return self.backbone.inputs.grid if self.backbone else signature.two_dimensional
