"""Sets up .venv beside the project, once for each change of its requirements. Standard library only."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python_with(extra: str) -> Path:
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before anything is installed
        sys.exit("rope-export needs Python 3.11 or later.")
    requirements = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = ENVIRONMENT / f"installed-{extra}"
    digest = hashlib.sha256(requirements).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return PYTHON
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    install = [str(PYTHON), "-m", "pip", "install", "--quiet", "-c", "constraints.txt"]
    # timm asks for torchvision, whose wheels do not import beside a CPU build of torch. No model needs it.
    for wanted in (["-e", f".[{extra}]"], *[["--no-deps", "timm"]] * (extra == "test")):
        if subprocess.call([*install, *wanted], cwd=ROOT, stdout=sys.stderr):
            sys.exit("pip could not install the requirements; its message is above.")
    stamp.write_text(digest)
    return PYTHON
