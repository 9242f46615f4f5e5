"""What a run must show. The arguments, the model and the target decide that. A file cannot lower it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from rope_export.core.errors import choose
from rope_export.verdict import outcomes
from rope_export.verdict.coverage import Evidence
from rope_export.verdict.outcomes import Claim

# `export` verifies its graph as `verify` does.
Command = Literal["verify", "backbone", "check", "fix"]
# What --require takes beside the kinds of evidence.
TOOL_WORD = "tool"
NO_MODEL = "no --against"
NO_CONFIG = "no config.json"
NO_WEIGHTS = "no weights"
ROPE_ONLY = "--rope-only"


@dataclass(frozen=True)
class Obligation:
    claim: Claim
    # Why the run may pass without it, or "" if it may not. A fault that is found fails the run either way.
    waiver: str = ""
    # --require names it, so that neither a waiver nor an excuse applies.
    is_demanded: bool = False


@dataclass(frozen=True)
class Request:
    """The facts of a request that bear on what must be shown."""

    command: Command
    # Why there is no RoPE, no attention layer and no output to compare with. Each is "" if there is.
    lacks_rope: str = ""
    lacks_attention: str = ""
    lacks_outputs: str = ""
    rope_only: bool = False
    # False for a part of a model that rightly has no RoPE, such as its embeddings.
    has_rope: bool = True
    # Why the file is only loaded and not run, or "" if it is run.
    lacks_runs: str = ""
    # The further providers that the graph is to run on, and why the vendor's tool is not among them.
    providers: tuple[str, ...] = ()
    lacks_tool: str = ""
    fp16_device: bool = False
    has_max_position: bool = False
    required: tuple[str, ...] = ()


def parse_required(words: Iterable[str]) -> tuple[str, ...]:
    choices = (*get_args(Evidence), TOOL_WORD)
    return tuple(dict.fromkeys(choose("evidence", word, choices) for word in words))


def obligations(request: Request) -> list[Obligation]:
    demanded = {outcomes.TOOL if word == TOOL_WORD else Claim(word) for word in request.required}
    return [Obligation(claim, waiver, claim in demanded) for claim, waiver in _claims(request)]


def _claims(request: Request) -> Iterator[tuple[Claim, str]]:
    """Yield each claim with its waiver."""
    if request.command != "check":
        yield outcomes.BUILT, ""
    yield outcomes.RULES, ""
    yield outcomes.RUNS, ROPE_ONLY if request.rope_only else request.lacks_runs
    if request.has_rope:
        yield outcomes.ROPE, request.lacks_rope
    if request.has_rope and (request.command != "verify" or outcomes.ATTENTION.name in request.required):
        yield outcomes.ATTENTION, request.lacks_attention
    yield outcomes.OUTPUTS, ROPE_ONLY if request.rope_only else request.lacks_outputs
    if request.lacks_tool:
        yield outcomes.TOOL, request.lacks_tool
    for name in request.providers:
        yield outcomes.on_provider(name), ""
    if request.command == "verify":
        # A graph of the RoPE alone is compared with float64, which settles the rest.
        return
    if request.command == "fix":
        yield outcomes.UNCHANGED, ""
    if request.has_rope and not request.lacks_outputs and not request.rope_only:
        yield outcomes.CONTROL, ""
    if not request.has_rope:
        return
    if request.fp16_device:
        yield outcomes.ANGLES, ""
    elif request.command != "backbone":
        yield outcomes.ANGLES, "the target does not compute in fp16"
    if request.has_max_position:
        yield outcomes.REACH, ""
