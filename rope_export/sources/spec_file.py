"""Reads and writes spec files. A spec file is a short TOML file that describes a RoPE without its model."""

import hashlib
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w

from rope_export.core.errors import RequestError, choose
from rope_export.sources.grid_specs import dinov3_variants, tarflow_variants
from rope_export.sources.text_file import read_text
from rope_export.sources.transformers_spec import transformers_variants
from rope_export.sources.validation import require_shallow, too_deep
from rope_export.sources.variant import Variant
from rope_export.system.protection import OutputKind, will_read

KINDS = {"dinov3": dinov3_variants, "tarflow": tarflow_variants, "transformers": transformers_variants}
# tomllib takes quadratic time over a long dotted key, so TOML gets a tighter limit than JSON.
MAX_SPEC_CHARACTERS = 2**18
MAX_LINE_DOTS = 2100

SIGNATURE = "# Written by rope-export show. You may edit it. Checksum: "


def spec_variants(table: Mapping[str, Any]) -> list[Variant]:
    """Return the RoPEs that the content of a spec file describes, by the reader for its `kind`."""
    if "kind" not in table:
        raise RequestError("The key kind is missing.", f"Set it to one of: {', '.join(KINDS)}.")
    kind = choose("kind", str(table["kind"]), KINDS)
    return KINDS[kind]({**table, "kind": kind})


def parse_spec(text: str) -> list[Variant]:
    """Return the RoPEs that the text of a spec file describes.

    Raises:
        RequestError: The text is too large, is not TOML, or is not a valid spec.
    """
    if len(text) > MAX_SPEC_CHARACTERS:
        raise RequestError(f"A spec file may have {MAX_SPEC_CHARACTERS} characters at most.", "Shorten it.")
    if any(line.count(".") > MAX_LINE_DOTS for line in text.splitlines()):
        # A key with that many dots would be nested too deeply for the parser.
        raise RequestError(
            f"A line has more than {MAX_LINE_DOTS:,} dots, as only a deeply nested key or a long list has.",
            "Break a long list into several lines.",
        )

    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise RequestError(f"The file is not valid TOML: {error}.", "Mend it at that place.") from error
    except RecursionError as error:
        raise too_deep() from error
    require_shallow(table)
    return spec_variants(table)


def spec_text(spec: Mapping[str, Any]) -> str:
    return tomli_w.dumps(spec)


def signed(text: str) -> str:
    """Add a last line by which a later run knows that nobody has edited the file."""
    checksum = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{text}\n{SIGNATURE}{checksum}\n"


def _is_written_spec(path: Path) -> bool:
    """Tell whether the file is signed, and has not been edited since."""
    try:
        text = read_text(path)
    except RequestError:
        return False
    content, _, _ = text.partition(f"\n{SIGNATURE}")
    return text == signed(content)


WRITTEN_SPEC = OutputKind("a spec file as `rope-export show` wrote it", _is_written_spec)


def builtin_texts() -> dict[str, str]:
    """Return the text of each built-in spec file, by its name and in the order of the names."""
    folder = files("rope_export.models").joinpath("builtin")
    will_read(map(str, folder.iterdir()))
    texts = {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in folder.iterdir()}
    return dict(sorted(texts.items()))
