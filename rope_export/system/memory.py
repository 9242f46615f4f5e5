"""Tells how much memory this process may use. In a container that is the cgroup's limit, not the host's."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _CgroupNames(NamedTuple):
    """The files of one version of cgroups, and the statistic for the file cache that the kernel can drop."""

    mount: str
    limit: str
    usage: str
    reclaimable: str


VERSION_1 = _CgroupNames("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
VERSION_2 = _CgroupNames("", "memory.max", "memory.current", "inactive_file")


def total_memory() -> int:
    """Return the bytes of the host's memory, or the tightest cgroup limit if that is lower."""
    limits = [limit for limit, _ in _limits_and_usage()]
    return int(min([psutil.virtual_memory().total, *limits]))


def available_memory() -> int:
    """Return the bytes that can still be allocated, on the host and under every cgroup limit."""
    unused = [max(limit - used, 0) for limit, used in _limits_and_usage()]
    return int(min([psutil.virtual_memory().available, *unused]))


def _limits_and_usage() -> Iterator[tuple[int, int]]:
    """Yield the limit of each cgroup that has one, and the bytes in use there that the kernel cannot drop."""
    for folder, names in _cgroup_folders():
        if not (folder / names.limit).exists():
            continue
        limit = (folder / names.limit).read_text().strip()
        if limit == "max":
            continue

        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        usage = int((folder / names.usage).read_text())
        reclaimable = int(statistics.get(names.reclaimable, 0))
        yield int(limit), usage - reclaimable


def _cgroup_folders() -> Iterator[tuple[Path, _CgroupNames]]:
    """Yield this process's cgroup and those above it, since a limit on any of them applies."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Only version 1 names its controllers.
        names = VERSION_1 if controllers else VERSION_2
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield CGROUPS / names.mount / ancestor, names
