"""The files that go with a model's graphs: its config, and its tokenizer or preprocessor."""

import copy
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rope_export.core.errors import RequestError
from rope_export.sources.checkpoint import commit_of
from rope_export.sources.hub import HubName, fetch_matching
from rope_export.system.protection import will_read

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
PATTERNS = (
    GENERATION_CONFIG,
    "tokenizer*.json",
    "*tokenizer*.model",
    "spiece.model",
    "sentencepiece*.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "chat_template.*",
    "*processor_config.json",
    "LICENSE*",
)
# transformers.js reads its own settings from this key of config.json.
JS_CONFIG = "transformers.js_config"
# Among those, this is the number of data files of each graph, or one number for them all.
JS_DATA_COUNTS = "use_external_data_format"


def companions_of(model: str, config: Path) -> list[Path]:
    """Return the tokenizer's and the preprocessor's files beside a config. For an id, download them."""
    if not Path(model).exists():
        at_commit = HubName.parse(model)._replace(revision=commit_of(model, config))
        fetch_matching(str(at_commit), PATTERNS)
    files = {file for pattern in PATTERNS for file in config.parent.glob(pattern) if file.is_file()}
    will_read(files)
    return sorted(files)


def copy_file(source: Path, destination: Path) -> None:
    """Copy a file's content. A link becomes a file, and the copy is not read-only."""
    will_read([source])
    if not source.exists():
        raise RequestError(f"{source} is a link that leads nowhere.", "Restore its file, or remove it.")
    shutil.copyfile(source, destination)


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", "utf-8")


def with_js_settings(config: Mapping[str, Any], **settings: object) -> dict[str, Any]:
    """Return a config with these settings for transformers.js, beside those that it has."""
    document = copy.deepcopy(dict(config))
    earlier = document.get(JS_CONFIG)
    document[JS_CONFIG] = (earlier if isinstance(earlier, dict) else {}) | settings
    return document


def js_data_name(file: Path) -> str:
    """Return the name under which transformers.js looks for a file's external data."""
    return f"{file.name}_data"
