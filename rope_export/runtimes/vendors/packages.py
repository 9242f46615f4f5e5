"""Vendors' tools, each in a folder of its own that only its worker process imports from."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import platformdirs

from rope_export.core.errors import RequestError

HOME_VARIABLE = "ROPE_EXPORT_HOME"
# For each pin, the SHA-256 of each of its wheels. scripts/pin_hashes.py writes it.
HASHES = files("rope_export.models") / "wheel_hashes.toml"


@dataclass(frozen=True)
class Package:
    licence: str
    # The pins and options of each call of pip. No dependencies are installed: what is not listed here comes
    # from rope-export's environment.
    pip_calls: tuple[tuple[str, ...], ...]
    # The name that it is imported by, if it can also live beside rope-export's own dependencies.
    module: str | None = None

    @property
    def pins(self) -> list[str]:
        return [argument for arguments in self.pip_calls for argument in arguments if _is_pin(argument)]

    @property
    def folder(self) -> Path:
        """Return where the package is installed. That depends on its pins and on the version of Python."""
        home = os.environ.get(HOME_VARIABLE) or platformdirs.user_data_dir("rope-export")
        digest = hashlib.sha256(repr((self.pip_calls, sys.implementation.cache_tag)).encode()).hexdigest()
        name_and_version = self.pip_calls[0][0].replace("==", "-")
        return Path(home, f"{name_and_version}-{digest[:8]}").absolute()

    @property
    def is_installed(self) -> bool:
        return self.folder.is_dir() or bool(self.module and importlib.util.find_spec(self.module))

    def install(self) -> None:
        """Install the package, or raise RequestError. Its folder appears whole or not at all."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(prefix=".", dir=self.folder.parent))
        except OSError as error:
            remedy = f"Set {HOME_VARIABLE} to a folder that you can write to."
            raise RequestError(f"Cannot write to {self.folder.parent}: {error.strerror}.", remedy) from error
        try:
            for arguments in self.pip_calls:
                _pip(draft, arguments)
            draft.chmod(self.folder.parent.stat().st_mode)
            if not self.folder.is_dir():
                draft.rename(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _is_pin(argument: str) -> bool:
    return "==" in argument


def _pip(folder: Path, arguments: tuple[str, ...]) -> None:
    """Install pinned wheels into a folder. pip refuses one whose hash is not known, before it unpacks any."""
    known = tomllib.loads(HASHES.read_text("utf-8"))
    lines = [
        " ".join([pin, *(f"--hash=sha256:{digest}" for digest in known[pin])])
        for pin in filter(_is_pin, arguments)
    ]
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--require-hashes", "--target", str(folder)]
    options += [argument for argument in arguments if not _is_pin(argument)]
    with tempfile.TemporaryDirectory() as scratch:
        requirements = Path(scratch, "requirements.txt")
        requirements.write_text("\n".join(lines), "utf-8")
        command = [sys.executable, "-P", "-m", "pip", "install", *options, "--requirement", str(requirements)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")

    if "DO NOT MATCH THE HASHES" in result.stderr:
        raise RequestError(
            f"A file that pip fetched for {arguments[0]} does not have the hash that is known for it.",
            "Nothing was installed. Check which index pip uses, and clear its cache.",
        )
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise RequestError(
            f"pip could not install {arguments[0]}. {reason}",
            "Check the network. The vendors' tools are for x86-64 Linux, and RKNN for Python 3.11 or 3.12.",
        )
