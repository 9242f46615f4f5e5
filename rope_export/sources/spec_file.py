"""Spec files: TOML in, variants out, and back."""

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
    if "kind" not in table:
        raise RequestError("The key kind is missing.", f"Set it to one of: {', '.join(KINDS)}.")
    kind = choose("kind", str(table["kind"]), KINDS)
    return KINDS[kind]({**table, "kind": kind})


def parse_spec(text: str) -> list[Variant]:
    if len(text) > MAX_SPEC_CHARACTERS:
        raise RequestError(f"A spec file may have {MAX_SPEC_CHARACTERS} characters at most.", "Shorten it.")
    if any(line.count(".") > MAX_LINE_DOTS for line in text.splitlines()):
        raise too_deep()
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
    return f"{text}\n{SIGNATURE}{hashlib.sha256(text.encode()).hexdigest()[:8]}\n"


def _is_written_spec(path: Path) -> bool:
    try:
        text = read_text(path)
    except RequestError:
        return False
    return text == signed(text.partition(f"\n{SIGNATURE}")[0])


WRITTEN_SPEC = OutputKind("a spec file as `rope-export show` wrote it", _is_written_spec)


def builtin_texts() -> dict[str, str]:
    folder = files("rope_export.models").joinpath("builtin")
    will_read(map(str, folder.iterdir()))
    texts = {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in folder.iterdir()}
    return dict(sorted(texts.items()))
