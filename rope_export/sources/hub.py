"""Hugging Face ids: the downloads and nothing else, and a plain account of why one could not be had."""

import os
import re
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest import mock

from rope_export.core.errors import RequestError, brief, missing_extra, suggest, summary

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::(\w[\w.-]*(?:/\w[\w.-]*)*))?")
FILE_SUFFIXES = (".json", ".toml", ".onnx", ".py")
NO_CONFIG = (
    "For a diffusers pipeline, name its model with --subfolder transformer. "
    "A RoPE alone can go in a spec file."
)
Source = TypeVar("Source")


class HubName(NamedTuple):
    """Written `repository@revision:subfolder`, with or without the last two."""

    repository: str
    revision: str = ""
    subfolder: str = ""

    @classmethod
    def parse(cls, name: str) -> "HubName":
        match = HUB_ID.fullmatch(name)
        return cls(*match.groups("")) if match else cls(name)

    def __str__(self) -> str:
        return f"{f'{self.repository}@{self.revision}'.rstrip('@')}:{self.subfolder}".rstrip(":")


def is_hub_id(name: str) -> bool:
    """A mistyped path is not sent to the Hub."""
    is_path = HubName.parse(name).repository.endswith(FILE_SUFFIXES) or Path(name.partition("/")[0]).exists()
    return bool(HUB_ID.fullmatch(name)) and not is_path


def located(source: Source, revision: str | None, subfolder: str | None) -> Source | str:
    """The source that --revision and --subfolder choose."""
    if revision is None and subfolder is None:
        return source
    name = str(source) if isinstance(source, str | os.PathLike) else ""
    if revision is None and subfolder and os.path.isdir(name):
        if not os.path.isdir(inner := os.path.join(name, subfolder)):
            raise RequestError(
                f"{name} has no subfolder {brief(subfolder)}.",
                suggest(
                    subfolder, sorted(dir_entry.name for dir_entry in os.scandir(name) if dir_entry.is_dir())
                ),
            )
        return inner
    if not is_hub_id(name):
        raise RequestError(
            "--revision is for a Hugging Face id, and --subfolder for an id or a folder.", "Leave it out."
        )
    own = HubName.parse(name)
    chosen = str(HubName(own.repository, revision or own.revision, (subfolder or own.subfolder).strip("/")))
    if not is_hub_id(chosen):
        raise RequestError(f"{brief(chosen)} names no revision and subfolder.", "Check their spelling.")
    return chosen


def fetch_config(name: str) -> Path:
    if (path := fetch(name, "config.json")) is None:
        raise RequestError("The model has no config.json.", NO_CONFIG)
    return path


def fetch(model: str, file: str, commit: str | None = None) -> Path | None:
    """None if the repository has no such file."""
    repository, asked, subfolder = HubName.parse(model)
    name = f"{subfolder}/{file}".lstrip("/")
    revision = commit or asked or None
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
    except errors.RevisionNotFoundError as error:
        raise RequestError(
            f"The model has no revision {brief(revision)}.", "Give a branch, a tag or a commit."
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
        if commit and not isinstance(try_to_load_from_cache(repository, name, revision=revision), str | None):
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
    except Exception as error:  # the client passes on its transport's own kinds
        raise RequestError(
            f"The download of {name} broke off. {summary(error)}",
            "Check the network and the room in the Hugging Face cache, and run it again.",
        ) from error
