"""The base of the modules that are handed to torch.export in place of a model."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from rope_export.backbones.spellings.mending import Spellings


class MendedModel(nn.Module):
    """Takes a model's inputs in order, as the exporter gives them, and runs it with its spellings mended."""

    def __init__(self, model: nn.Module, input_names: list[str], spellings: Spellings) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.spellings = spellings

    def run_mended(self, call: Callable[[Any, dict[str, Tensor]], Any], inputs: Sequence[Tensor]) -> Any:
        """Return what `call` gives for the model and its inputs by name."""
        named_inputs = dict(zip(self.input_names, inputs, strict=True))
        return self.spellings.call(self.model, call, self.model, named_inputs)
