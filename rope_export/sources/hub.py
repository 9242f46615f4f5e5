"""Parses Hugging Face ids, downloads their files, and says plainly why one could not be had."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from rope_export.core.errors import RequestError, brief, missing_extra, suggest, summary

# Its groups are the repository, the revision and the subfolder.
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::(\w[\w.-]*(?:/\w[\w.-]*)*))?")
FILE_SUFFIXES = (".json", ".toml", ".onnx", ".ort", ".py")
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
    with _hub_client(name, revision) as hub:
        try:
            return Path(hub.hf_hub_download(repository, name, revision=revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError):
            # Offline, the cache still knows which files the repository lacks: it gives a marker for those.
            cached = hub.try_to_load_from_cache(repository, name, revision=revision)
            is_known_missing = not isinstance(cached, str | None)
            if commit and is_known_missing:
                return None
            raise


def fetch_matching(model: str, patterns: Sequence[str], left_out: Sequence[str] = ()) -> tuple[Path, HubName]:
    """Download the files whose paths match a pattern. Return their folder, and the id at their commit.

    Raises:
        RequestError: The model or the revision cannot be had, or the download failed.
    """
    repository, revision, subfolder = HubName.parse(model)
    wanted = [f"{subfolder}/{pattern}".lstrip("/") for pattern in patterns]
    with _hub_client("the list of its files", revision) as hub:
        snapshot = hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=wanted, ignore_patterns=list(left_out)
        )
    # The cache names a snapshot's folder after its commit.
    return Path(snapshot, subfolder), HubName(repository, Path(snapshot).name, subfolder)


def fetch_bytes(model: HubName, file: str, start: int, length: int) -> bytes:
    """Download a part of a file, which is not cached. Raises RequestError if that fails."""
    with _hub_client(file, model.revision) as hub:
        url = hub.hf_hub_url(model.repository, file, subfolder=model.subfolder, revision=model.revision)
        headers = hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
        with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            hub.utils.hf_raise_for_status(response)
            # A server that ignores the range would send every weight.
            content = response.read() if response.status_code == HTTPStatus.PARTIAL_CONTENT else b""
    if len(content) != length:
        raise RequestError(
            f"The server did not send the bytes of {file} that hold the RoPE's tables.",
            "Leave out --rope-only, or download the model and name its folder.",
        )
    return content


@contextmanager
def _hub_client(wanted: str, revision: str | None) -> Iterator[Any]:
    """Yield huggingface_hub, and turn its errors into RequestError. `wanted` names what is downloaded."""
    try:
        import huggingface_hub
        from huggingface_hub import constants, errors
    except ImportError as error:
        raise missing_extra("A Hugging Face id", "transformers", "hf") from error

    try:
        # Otherwise the client reports on its environment. It reads the variable for that only on import.
        with mock.patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True):
            yield huggingface_hub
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
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise _not_cached_error(wanted, error) from error
    except Exception as error:  # the client passes on its transport's own kinds
        raise RequestError(
            f"The download of {wanted} broke off. {summary(error)}",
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
