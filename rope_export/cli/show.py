"""What `show` prints."""

from collections.abc import Sequence
from pathlib import Path

from rope_export.cli import terminal
from rope_export.cli.terminal import say
from rope_export.core.errors import RequestError, brief
from rope_export.core.position_range import PositionRange
from rope_export.core.rope import Rope
from rope_export.core.sizes import named_layers, spans
from rope_export.core.targets import targets
from rope_export.sources.resolve import load, load_builtin, only_one
from rope_export.sources.spec_file import WRITTEN_SPEC, builtin_texts, signed, spec_text
from rope_export.sources.variant import Variant
from rope_export.system.files import write_whole
from rope_export.system.protection import writing
from rope_export.verdict.results import FoundRope

# For a model, these are read off the q and k of its own attention layers.
OBSERVED = ("head_dim", "num_attention_heads", "num_key_value_heads", "embed_dim", "num_heads")
MAX_DOUBTS = 10
POSITIONS = {
    "sequence": "position_ids [batch, tokens]",
    "mrope": "position_ids [3, batch, tokens]: time, height, width",
    "axial": "position_ids [tokens, 2]",
    "grid": "grid [2]: height, width",
}


def show_catalogue() -> None:
    """Print the built-ins, the targets and the providers."""
    from rope_export.runtimes.providers import PROVIDERS

    screen = terminal.console()
    rows: list[Sequence[object]] = []
    for name, text in builtin_texts().items():
        description = text.splitlines()[0].removeprefix("# ")
        rows.append((name, load_builtin(name)[0].rope.kind, description))
    terminal.table(screen, ["Built-in", "Positions", "What it is"], rows)
    say(screen)

    rows = []
    for target in targets().values():
        sizes = "fixed" if target.static else "dynamic"
        rows.append(
            (target.name, target.opset, sizes, target.summary, target.ran_on or "not run: documents only")
        )
    terminal.table(screen, ["Target", "Opset", "Sizes", "For", "Run on"], rows)
    say(screen)

    rows = []
    for provider in PROVIDERS.values():
        gives = "compiles only" if provider.compiles_only else "numbers"
        installed = ""
        if provider.package:
            installed = "yes" if provider.is_installed else "no"
        rows.append((provider.name, provider.tool or "onnxruntime", gives, provider.chip, installed))
    terminal.table(screen, ["Provider", "Tool", "Gives", "Default chip", "Installed"], rows)


def show_source(
    source: str, part: str | None, layer_type: str | None, output: Path | None, force: bool
) -> None:
    """Print the RoPE of an ONNX file or of a source. `output` gets a source's RoPE as a spec file."""
    if source.lower().endswith(".onnx"):
        if part or layer_type or output:
            raise RequestError(
                "--part, --layer-type and -o are for a source, not for an ONNX file.", "Leave them out."
            )
        _show_file(source)
        return
    with writing([(output, WRITTEN_SPEC)], force):
        variants = load(source, part=part, layer_type=layer_type)
    if output:
        write_whole(output, signed(spec_text(only_one(variants).spec)).encode())
    _show_variants(variants)
    if output:
        say(terminal.console(), f"Wrote {output}")


def _show_file(name: str) -> None:
    from rope_export.api.show import read_contents

    screen = terminal.console()
    contents = read_contents(Path(name))
    for rope in contents.ropes:
        say(screen, f"{name}, {named_layers(rope.layers)}" if rope.layers else name, "bold")
        terminal.table(screen, ["Setting", "Value"], _facts_of_file(rope).items())
        say(screen)
    if not contents.ropes:
        say(screen, f"No RoPE was found in {name}.")
    elif contents.plain_layers:
        say(screen, f"q or k has no RoPE in {named_layers(contents.plain_layers)}.")
    for doubt in contents.doubts[:MAX_DOUBTS]:
        say(screen, f"Not read: {doubt}.")


def _facts_of_file(rope: FoundRope) -> dict[str, str]:
    """Return the rows that describe a RoPE which was found in a file."""
    facts = {"rotated channels": f"{rope.rotated_channels} of {rope.head_dim}", "pairing": rope.pairing}
    if rope.prefix_tokens:
        facts["prefix tokens"] = "passed through"
    if rope.frequencies is None or rope.axes is None:
        return facts | {
            "frequencies": "not known: the tables are inputs"
            if rope.tables_are_inputs
            else "not fixed, or not known without a grid"
        }
    facts["theta"] = (
        f"{rope.theta:,.10g}" if rope.theta else "none gives them all: the frequencies are scaled"
    )
    if rope.theta and not any(rope.axes) and abs(abs(rope.frequencies[0]) - 1) > 1e-3:
        facts["linear factor"] = f"{1 / abs(rope.frequencies[0]):.4g}"
    facts["frequencies"] = (
        f"{len(rope.frequencies)}, from {rope.frequencies[0]:.6g} to {rope.frequencies[-1]:.6g}"
    )
    facts["amplitude"] = f"{rope.amplitude:.6g}"
    if any(rope.axes):
        facts["axis of each pair"] = "".join("THW"[axis + 2 - max(rope.axes)] for axis in rope.axes)
    if rope.threshold is not None:
        facts["threshold"] = f"other frequencies for lengths above {rope.threshold}"
    if rope.irregular_from is not None:
        facts["irregular"] = (
            f"from position {rope.irregular_from} on, the tables do not follow these frequencies"
        )
    if rope.max_position is not None:
        facts["valid positions"] = f"0..{rope.max_position}"
    return facts


def _show_variants(variants: Sequence[Variant]) -> None:
    screen = terminal.console()
    for variant in variants:
        say(screen, variant.label, "bold")
        settings = {
            key: value for key, value in variant.spec.items() if key not in ("kind", "rope_parameters")
        }
        settings |= variant.spec.get("rope_parameters", {})
        rows = [
            (
                key,
                value if isinstance(value, str) else brief(value),
                _origin(variant, key),
            )
            for key, value in settings.items()
        ]
        rows += [(key, value, "derived") for key, value in _derived_facts(variant.rope).items()]
        for name, layers in (
            ("used by layers", variant.layers),
            ("layers with no RoPE", variant.plain_layers),
        ):
            if layers:
                rows.append((name, spans(layers), "observed"))
        terminal.table(screen, ["Setting", "Value", "From"], rows)
        for note in variant.notes:
            say(screen, f"Note: {note}")
        say(screen)


def _origin(variant: Variant, key: str) -> str:
    """Say where the value of a setting came from."""
    if variant.upstream and key in OBSERVED:
        return "observed"
    return "default" if key in variant.defaults else "given"


def _derived_facts(rope: Rope) -> dict[str, str]:
    """Return the rows that follow from a source's settings."""
    layout = rope.layout
    frequencies = rope.schedule.at(1)
    facts = {
        "input": POSITIONS[rope.kind],
        "rotated channels": f"0..{layout.width - 1} of {layout.head_dim}",
        "pairing": layout.pairing,
        "frequencies": f"{layout.pairs}, from {frequencies[0]:.6g} to {frequencies[-1]:.6g}",
        "amplitude": f"{rope.amplitude:.6g}",
    }
    if rope.axis_count > 1:
        facts["axis of each pair"] = "".join("THW"[axis + 3 - rope.axis_count] for axis in rope.axes)
    if rope.schedule.threshold:
        facts["threshold"] = f"other frequencies for lengths above {rope.schedule.threshold}"
    if rope.integer_positions:
        facts["valid positions"] = f"0..{PositionRange.to_build(rope).last}"
    return facts
