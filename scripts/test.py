"""Sets up the environment and runs the tests. Other arguments go to pytest."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from environment import ENVIRONMENT, ROOT, python_with

VENDORS = "qnn", "openvino", "rknn", "rknn-2.3.2", "myriad", "tensorrt", "tract", "litert", "ncnn"
VULKAN_PACKAGES = "mesa-lavapipe=26.2.3", "libvulkan-loader=1.4.357.0"
# The markers are described in pyproject.toml.
DEFAULT_TIER = "not slow and not needs"
QUICK_TIER = f"quick and {DEFAULT_TIER}"


def _has_vulkan() -> bool:
    """Tell whether WebGPU can run. With micromamba, this sets up Mesa's driver, which needs no GPU."""
    if not shutil.which("micromamba"):
        return any(Path("/usr/share/vulkan/icd.d").glob("*.json"))
    prefix = ENVIRONMENT / "vulkan"
    loader = prefix / "loader" / "libvulkan.so.1"
    if not loader.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge"]
        if subprocess.call([*create, *VULKAN_PACKAGES]):
            return False
        # The loader gets a folder of its own, so that conda's other libraries hide none of the system's.
        loader.parent.mkdir(exist_ok=True)
        loader.symlink_to(prefix / "lib" / loader.name)
    os.environ["VK_DRIVER_FILES"] = str(prefix / "share" / "vulkan" / "icd.d")
    search_path = [str(loader.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(search_path)
    return True


def install_vendors(python: Path) -> None:
    """Where a tool cannot be installed, its tests are skipped and pytest lists them. In CI that fails."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return
    for vendor in (*VENDORS, *["webgpu"] * _has_vulkan()):
        status = subprocess.call([python, "-P", "-m", "rope_export", "install", vendor])
        if status and os.environ.get("CI"):
            sys.exit(status)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    tiers = parser.add_mutually_exclusive_group()
    tiers.add_argument("--quick", action="store_true", help="run only the quickest tests")
    tiers.add_argument(
        "--vendors", action="store_true", help="install the vendors' tools, and run every test"
    )
    options, for_pytest = parser.parse_known_args()
    python = python_with("test")
    # The tools go inside .venv, so that the tests change nothing in the user's own folders.
    os.environ.setdefault("ROPE_EXPORT_HOME", str(ENVIRONMENT / "providers"))
    if options.vendors:
        install_vendors(python)
        selection = []
    else:
        selection = ["-m", QUICK_TIER if options.quick else DEFAULT_TIER]
    pytest = [python, "-m", "pytest", "-n", "2", "--dist", "worksteal"]
    return subprocess.call([*pytest, *selection, *for_pytest], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
