"""Sets up the environment and the vendors' tools, and runs the tests. Arguments go to pytest."""

import os
import platform
import subprocess
import sys

from environment import ENVIRONMENT, ROOT, python_with

VENDORS = "rknn", "rknn-2.3.2", "myriad", "tensorrt", "tract"

python = python_with("test")
# Inside .venv, so that the tests change nothing in the user's own folders.
os.environ.setdefault("ROPE_EXPORT_HOME", str(ENVIRONMENT / "providers"))
if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
    # Where one cannot be installed, its tests are skipped, and pytest lists them. Not so in CI.
    for vendor in VENDORS:
        if subprocess.call([python, "-P", "-m", "rope_export", "install", vendor]) and os.environ.get("CI"):
            sys.exit(1)
sys.exit(subprocess.call([python, "-m", "pytest", "-n", "2", *sys.argv[1:]], cwd=ROOT))
