import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

from hypothesis import settings

import rope_export  # noqa: F401 - turns onnxruntime's telemetry off before a test imports it

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
