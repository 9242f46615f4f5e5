"""Writes the hashes of the wheels that `rope-export install` may fetch. Run it after changing a pin.

python scripts/pin_hashes.py
"""

import json
import re
import urllib.request
from pathlib import Path

import tomli_w
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from rope_export.runtimes.providers import PROVIDERS
from rope_export.runtimes.vendors.packages import HASHES

INDEX = "https://pypi.org/simple/{}/"
HEADER = "# scripts/pin_hashes.py writes this file.\n"
# The tools run on desktops and servers.
PLATFORMS = re.compile(r"any|manylinux.*(x86_64|aarch64)|linux_x86_64|macosx.*|win_(amd|arm)64")


def hashes_of(pin: str) -> list[str]:
    name, version = pin.split("==")
    headers = {"Accept": "application/vnd.pypi.simple.v1+json"}
    with urllib.request.urlopen(
        urllib.request.Request(INDEX.format(canonicalize_name(name)), None, headers)
    ) as page:
        files = json.load(page)["files"]
    hashes = []
    for file in files:
        if file["filename"].endswith(".whl") and f"-{Version(version)}" in file["filename"]:
            _, own_version, _, tags = parse_wheel_filename(file["filename"])
            if own_version == Version(version) and any(PLATFORMS.fullmatch(tag.platform) for tag in tags):
                hashes.append(file["hashes"]["sha256"])
    if not hashes:
        raise SystemExit(f"The index has no wheel of {pin}.")
    return sorted(hashes)


def main() -> None:
    pins = {pin for provider in PROVIDERS.values() if provider.package for pin in provider.package.pins}
    Path(str(HASHES)).write_text(
        HEADER + tomli_w.dumps({pin: hashes_of(pin) for pin in sorted(pins)}), "utf-8"
    )


if __name__ == "__main__":
    main()
