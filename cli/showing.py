"""What `show` prints."""

from collections.abc import Sequence

from rope_export.cli import terminal
from rope_export.cli.terminal import say
from rope_export.errors import brief
from rope_export.graphs.plan import default_max_position
from rope_export.sources.resolve import load_builtin
from rope_export.sources.spec_file import builtin_texts
from rope_export.sources.variant import Variant
from rope_export.targets import targets
from rope_export.variants.rope import Rope

POSITIONS = {
    "sequence": "position_ids [batch, tokens]",
    "mrope": "position_ids [3, batch, tokens]: time, height, width",
    "axial": "position_ids [tokens, 2]",
    "grid": "grid [2]: height, width",
}


def show_catalogue() -> None:
    screen = terminal.console()
    rows = [
        (name, load_builtin(name)[0].rope.kind, text.splitlines()[0].removeprefix("# "))
        for name, text in builtin_texts().items()
    ]
    terminal.table(screen, ["Built-in", "Positions", "What it is"], rows)
    say(screen)
    terminal.table(
        screen,
        ["Target", "Opset", "Sizes", "For", "Run on"],
        (
            (
                t.name,
                t.opset,
                "fixed" if t.static else "dynamic",
                t.summary,
                t.ran_on or "not run: documents only",
            )
            for t in targets().values()
        ),
    )


def show_variants(variants: Sequence[Variant]) -> None:
    screen = terminal.console()
    for variant in variants:
        say(screen, variant.label, "bold")
        settings = {key: value for key, value in variant.spec.items() if key != "rope_parameters"}
        settings |= variant.spec.get("rope_parameters", {})
        rows = [
            (
                key,
                value if isinstance(value, str) else brief(value),
                "default" if key in variant.defaults else "given",
            )
            for key, value in settings.items()
        ]
        rows += [(key, value, "derived") for key, value in _derived(variant.rope).items()]
        terminal.table(screen, ["Setting", "Value", "From"], rows)
        for note in variant.notes:
            say(screen, f"Note: {note}")
        say(screen)


def _derived(rope: Rope) -> dict[str, str]:
    layout, frequencies = rope.layout, rope.schedule.at(1)
    facts = {
        "input": POSITIONS[rope.kind],
        "rotated channels": f"{layout.start}..{layout.start + layout.width - 1} of {layout.head_dim}",
        "pairing": layout.pairing,
        "frequencies": f"{layout.pairs}, from {frequencies[0]:.6g} to {frequencies[-1]:.6g}",
        "amplitude": f"{rope.amplitude:.6g}",
    }
    if rope.axis_count > 1:
        facts["axis of each pair"] = "".join("THW"[axis + 3 - rope.axis_count] for axis in rope.axes)
    if rope.schedule.threshold:
        facts["threshold"] = f"other frequencies for lengths above {rope.schedule.threshold}"
    if rope.integer_positions:
        facts["valid positions"] = f"0..{default_max_position(rope)}"
    return facts
