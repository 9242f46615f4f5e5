"""What a whole file is compared with: a model's RoPE, its eager form, both or neither."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rope_export.core.sizes import MAX_TOKENS
from rope_export.sources.variant import Variant
from rope_export.verdict import obligations
from rope_export.verification.scenarios.tables import SIDES, wanted_count

if TYPE_CHECKING:
    from rope_export.backbones.reference.backbone import Backbone

UNDECLARED_ROPE = "the model does not say what its RoPE is"


@dataclass(frozen=True)
class Against:
    variants: Sequence[Variant] = ()
    backbone: "Backbone | None" = None
    notes: Sequence[str] = ()

    @property
    def context(self) -> int | None:
        """The number of positions that the model is meant for, if it says."""
        contexts = [each.context for each in self.variants if each.context]
        return min(contexts, default=self.backbone.context if self.backbone else None)

    def count(self, max_position: int | None) -> int | None:
        """Return the positions, or the patches of a side, to be judged. None if there is no model."""
        if max_position is not None:
            return max_position + 1
        if self.variants:
            return min(wanted_count(each, None) or MAX_TOKENS for each in self.variants)
        if self.backbone:
            return SIDES if self.backbone.inputs.grid else self.context or MAX_TOKENS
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
        return obligations.NO_WEIGHTS if self.variants else obligations.NO_MODEL
