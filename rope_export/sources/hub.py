"""Parses Hugging Face ids, downloads single files, and says plainly why one could not be had."""

import os
import re
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest import mock

from rope_export.core.errors import RequestError, brief, missing_extra, suggest, summary

# Its groups are the repository, the revision and the subfolder.
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::(\w[\w.-]*(?:/\w[\w.-]*)*))?")
FILE_SUFFIXES = (".json", ".toml", ".onnx", ".py")
NO_CONFIG = (
    "For a diffusers pipeline, name its model with --subfolder transformer. "
    "A RoPE alone can go in a spec file."
)
Source = TypeVar("Source")


class HubName(NamedTuple):
    """A Hugging Face id. It is written `repository@revision:subfolder`, with or without the last two."""

    repository: str
    revision: str = ""
    subfolder: str = ""

    @classmethod
    def parse(cls, name: str) -> "HubName":
        match = HUB_ID.fullmatch(name)
        return cls(*match.groups("")) if match else cls(name)

    def __str__(self) -> str:
        with_revision = f"{self.repository}@{self.revision}".rstrip("@")
        return f"{with_revision}:{self.subfolder}".rstrip(":")


def is_hub_id(name: str) -> bool:
    """Tell whether a name looks like an id and not like a path. A mistyped path is not sent to the Hub."""
    has_file_suffix = HubName.parse(name).repository.endswith(FILE_SUFFIXES)
    first_folder, _, _ = name.partition("/")
    is_path = has_file_suffix or Path(first_folder).exists()
    return bool(HUB_ID.fullmatch(name)) and not is_path


def located(source: Source, revision: str | None, subfolder: str | None) -> Source | str:
    """Return the source that --revision and --subfolder choose. With neither, that is `source` itself.

    Raises:
        RequestError: The source cannot take the option, or the option's value names nothing.
    """
    if revision is None and subfolder is None:
        return source

    name = str(source) if isinstance(source, str | os.PathLike) else ""
    if revision is None and subfolder and os.path.isdir(name):
        return _local_subfolder(name, subfolder)
    if not is_hub_id(name):
        raise RequestError(
            "--revision is for a Hugging Face id, and --subfolder for an id or a folder.", "Leave it out."
        )

    given = HubName.parse(name)
    revision = revision or given.revision
    subfolder = subfolder or given.subfolder
    chosen = str(HubName(given.repository, revision, subfolder.strip("/")))
    if not is_hub_id(chosen):
        raise RequestError(
            f"The revision or the subfolder in {brief(chosen)} has a character that is not allowed.",
            "Check their spelling.",
        )
    return chosen


def _local_subfolder(folder: str, subfolder: str) -> str:
    path = os.path.join(folder, subfolder)
    if not os.path.isdir(path):
        subfolders = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
        raise RequestError(f"{folder} has no subfolder {brief(subfolder)}.", suggest(subfolder, subfolders))
    return path


def fetch_config(name: str) -> Path:
    path = fetch(name, "config.json")
    if path is None:
        raise RequestError("The model has no config.json.", NO_CONFIG)
    return path


def fetch(model: str, file: str, commit: str | None = None) -> Path | None:
    """Download a file into the Hugging Face cache. Return its path, or None if the model has no such file.

    Args:
        model: A Hugging Face id, with or without a revision and a subfolder.
        file: The file's name, within that subfolder.
        commit: If given, it takes the place of the id's revision.

    Raises:
        RequestError: The model or the revision cannot be had, or the download failed.
    """
    repository, named_revision, subfolder = HubName.parse(model)
    name = f"{subfolder}/{file}".lstrip("/")
    revision = commit or named_revision or None
    try:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
    except ImportError as error:
        raise missing_extra("A Hugging Face id", "transformers", "hf") from error

    try:
        # Otherwise the client reports on its environment. It reads the variable for that only on import.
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
        if commit:
            # Offline, the cache still knows which files the repository lacks: it gives a marker for those.
            cached = try_to_load_from_cache(repository, name, revision=revision)
            is_known_missing = not isinstance(cached, str | None)
            if is_known_missing:
                return None
        raise _not_cached_error(name, error) from error
    except Exception as error:  # the client passes on its transport's own kinds
        raise RequestError(
            f"The download of {name} broke off. {summary(error)}",
            "Check the network and the room in the Hugging Face cache, and run it again.",
        ) from error


def _not_cached_error(name: str, error: Exception) -> RequestError:
    """Return the error for a file that neither the Hub nor the cache gave."""
    from huggingface_hub.errors import HfHubHTTPError

    cause: BaseException = error
    if not isinstance(error, HfHubHTTPError):
        cause = error.__cause__ or error

    if isinstance(cause, HfHubHTTPError):
        problem = "refused the request"
        remedy = "Check the id's spelling, and your access."
    else:
        problem = "cannot be reached (no network, or offline mode)"
        remedy = "Connect, or give the path of a config.json."
    return RequestError(f"Hugging Face {problem}, and {name} is not cached. {summary(cause)}", remedy)
