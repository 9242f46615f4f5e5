"""What a run must show about a graph, and what became of each attempt to show it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from rope_export.verdict.coverage import Coverage
from rope_export.verdict.findings import Finding


class Claim(NamedTuple):
    """One statement about a graph that an analysis can show to be true."""

    name: str
    # Only for a claim about a further provider.
    provider: str = ""


# These five are the evidence that a report lists under `checked`.
RULES = Claim("rules")
RUNS = Claim("runs")
ROPE = Claim("rope")
ATTENTION = Claim("attention")
OUTPUTS = Claim("outputs")
# The exporter and the rewrites did their work.
BUILT = Claim("the export")
# The result of `fix` computes what the original did, and runs wherever that ran.
UNCHANGED = Claim("the repair")
# The comparison of the outputs would fail if the RoPE were wrong.
CONTROL = Claim("the control")
# No angle is ruined in half precision.
ANGLES = Claim("the angles in fp16")
# The checks went as far as --max-position.
REACH = Claim("the last position")
# A quantized file's outputs have the signal-to-noise ratio that --min-snr asks for.
MIN_SNR = Claim("the signal-to-noise ratio")
# The vendor's own tool takes the graph. Where that tool runs, the claim is `on_provider` instead.
TOOL = Claim("the vendor's tool")
# The file has as many attention layers as the model.
ALL_LAYERS = Claim("the other layers")
# The file's outputs beside the model's own are right too.
FURTHER_OUTPUTS = Claim("the further outputs")
# The attention that is not the self-attention of the config's layers is right too.
OTHER_ATTENTION = Claim("the other attention")
# A part of a model that has no RoPE rotates nothing.
NO_ROTATION = Claim("the absence of a RoPE")
# A folder's file has a config to be compared with.
CONFIG_FOUND = Claim("its config")
# A decoder takes as many tokens as its genai_config.json allows.
CONTEXT = Claim("its context_length")


def on_provider(name: str) -> Claim:
    """Return the claim that a graph is also right on a vendor's tool, or in an emulation of fp16."""
    return Claim(f"the run on {name}", name)


class Gap(Enum):
    """Why a claim is unknown, where the verdict must tell the reasons apart."""

    # An analysis could not do its work.
    GAVE_UP = auto()
    # The caller computes cos and sin, so the file holds no frequencies that could be wrong.
    TABLES_ARE_INPUTS = auto()
    # The file rotates q and k, or makes tables, and has no attention layer.
    ROPE_ALONE = auto()
    # Cross-attention and pooling have no RoPE, and are not run.
    NO_SELF_ATTENTION = auto()
    # The scores could not be compared past a difference in the RoPE, which is judged by itself.
    ROPE_DIFFERS = auto()
    # The file has all of the model's outputs, and one more.
    FURTHER_OUTPUT = auto()
    # The file is one of several that the model was split into.
    PART_OF_A_MODEL = auto()
    # The file is the model but for its quantization, and no limit was set for what that loses.
    QUANTIZATION_LOSS = auto()
    # The quantized weights could not be shown to be the model's, nor to be another's.
    QUANTIZED_WEIGHTS = auto()


@dataclass(frozen=True)
class Passed:
    """The analysis went to its end. Apart from any `Failed` beside this, the claim holds."""

    claim: Claim
    coverage: Coverage | None = None


@dataclass(frozen=True)
class Failed:
    claim: Claim
    finding: Finding
    # How far the analysis had come.
    coverage: Coverage | None = None
    # The file differs from the config in a way that its weights could make up for.
    weights_may_explain: bool = False


@dataclass(frozen=True)
class Unknown:
    claim: Claim
    # A few words for the last line, such as "its tables are inputs".
    reason: str
    # What to report if the claim had to be shown.
    finding: Finding | None = None
    gap: Gap = Gap.GAVE_UP


Outcome = Passed | Failed | Unknown
