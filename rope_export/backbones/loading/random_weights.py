"""Gives random weights to a model that has none, and checks that a model fits in memory."""

import math
from collections.abc import Callable

import torch
from torch import nn

from rope_export.backbones.seeding import PrivateRandomness
from rope_export.core.errors import RequestError
from rope_export.system.memory import total_memory

RANDOM_WEIGHTS = (
    "The model has no weights, so it was given seeded random ones, scaled so that RoPE matters. "
    "The graph's structure is tested; it is not the trained model."
)
# The eager model, the exported one and the runtime each hold the weights.
COPIES_IN_MEMORY = 3
FP32_BYTES = 4
# LayerScale and a temperature of the keys start near 0, where they would hide the attention.
GAINS = ("lambda", "gamma", "temp")


def require_room(build: Callable[[], nn.Module]) -> None:
    """Raise RequestError if the model that `build` makes is too large to compare in this machine's memory."""
    with torch.device("meta"):
        size = FP32_BYTES * sum(weight.numel() for weight in build().parameters())
    memory = total_memory()
    if COPIES_IN_MEMORY * size > memory:
        raise RequestError(
            f"Its fp32 weights take {size / 1e9:.1f} GB, and comparing needs {COPIES_IN_MEMORY} times that. "
            f"This machine allows {memory / 1e9:.0f} GB.",
            "Use a larger machine. For the RoPE alone, `check --rope-only` and `verify` need no weights.",
        )


def initialised(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a model with seeded random weights that are large enough for RoPE to matter.

    The usual small weights make attention uniform, and then RoPE changes almost nothing.
    """
    with PrivateRandomness(0), torch.no_grad():
        model = build()
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                # Learned frequencies start as a RoPE's, and a frozen table may be one.
                if "freq" in name or not weight.requires_grad:
                    continue
                if weight.dim() > 1:
                    fan_in = weight.shape[-1] if weight.dim() == 3 else math.prod(weight.shape[1:])
                    weight.normal_(0, max(fan_in, 1) ** -0.5)
                elif name.startswith(GAINS):
                    weight.fill_(1)
    return model
