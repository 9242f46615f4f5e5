import psutil
import pytest

from rope_export.system import memory

pytestmark = pytest.mark.quick

GB = 2**30
VERSIONS = {
    "0::/pod/job": ("", "memory.max", "memory.current", "inactive_file", "max"),
    "4:memory:/pod/job": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        2**62,
    ),
}


@pytest.mark.parametrize("membership", VERSIONS)
def test_the_limit_of_a_container_counts(membership, tmp_path, monkeypatch):
    mount, limit, usage, cache, unlimited = VERSIONS[membership]
    (tmp_path / "cgroup").write_text(f"5:cpu:/other\n{membership}\n")
    for group, allowed in (("pod", GB), ("pod/job", unlimited)):
        (folder := tmp_path / mount / group).mkdir(parents=True)
        (folder / limit).write_text(f"{allowed}\n")
        (folder / usage).write_text(f"{GB // 2}\n")
        (folder / "memory.stat").write_text(f"anon 1\n{cache} {GB // 4}\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert (memory.total_memory(), memory.available_memory()) == (GB, 3 * GB // 4)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "absent")
    assert memory.total_memory() == psutil.virtual_memory().total
