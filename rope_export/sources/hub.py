"""Hugging Face ids: the downloads and nothing else, and a plain account of why one could not be had."""

import re
from pathlib import Path
from unittest import mock

from rope_export.core.errors import RequestError, missing_extra, summary

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_SUFFIXES = (".json", ".toml", ".onnx", ".py")


def is_hub_id(name: str) -> bool:
    """A mistyped path is not sent to the Hub."""
    is_path = name.endswith(FILE_SUFFIXES) or Path(name.partition("/")[0]).exists()
    return bool(HUB_ID.fullmatch(name)) and not is_path


def fetch_config(repository: str) -> Path:
    if (path := fetch(repository, "config.json")) is None:
        raise RequestError("The model has no config.json.", "Describe its RoPE in a spec file.")
    return path


def fetch(repository: str, name: str, revision: str | None = None) -> Path | None:
    """None if the repository has no such file."""
    try:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
    except ImportError as error:
        raise missing_extra("A Hugging Face id", "transformers", "hf") from error
    try:
        # Otherwise the client reports on its environment. Its variable is only read when it is imported.
        with mock.patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True):
            return Path(hf_hub_download(repository, name, revision=revision))
    except errors.GatedRepoError as error:
        raise RequestError(
            "The model is gated.", "Accept its licence on Hugging Face, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise RequestError(
            "There is no such file or folder, and Hugging Face has no public model with this id.",
            "Check the spelling. For a private model, run `hf auth login`.",
        ) from error
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        # Offline, the cache still knows which files the repository lacks: it gives a marker for those.
        if revision and not isinstance(
            try_to_load_from_cache(repository, name, revision=revision), str | None
        ):
            return None
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        answered = isinstance(cause, errors.HfHubHTTPError)
        problem = "refused the request" if answered else "cannot be reached (no network, or offline mode)"
        raise RequestError(
            f"Hugging Face {problem}, and {name} is not cached. {summary(cause)}",
            "Check the id's spelling, and your access."
            if answered
            else "Connect, or give the path of a config.json.",
        ) from error
