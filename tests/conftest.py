import os
from collections import Counter
from functools import cache

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

# Importing the package turns onnxruntime's telemetry off before a test imports it.
from rope_export.runtimes.providers import PROVIDERS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the cases of a sampled test that are outside its sample as slow, before `-m` selects."""
    seen = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.kwargs["every"]:
                item.add_marker("slow")
            seen[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def operators_listed_once():
    """Otherwise every export has onnxscript compile the same operators anew, for half a second."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxscript_apis, "get_torchlib_ops", cache(onnxscript_apis.get_torchlib_ops))
        yield


def pytest_runtest_setup(item):
    wanted = (name for mark in item.iter_markers("needs") for name in mark.args)
    if missing := [name for name in wanted if not PROVIDERS[name].is_installed]:
        pytest.skip(f"not installed: {', '.join(missing)}")
