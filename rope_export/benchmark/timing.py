"""Interleaved timing, so that a machine's drift falls on every graph alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import onnxruntime as ort

from rope_export.core.dtypes import Arrays
from rope_export.runtimes.ort import CPU, CUDA, FATAL_ONLY
from rope_export.runtimes.session import Content

MIN_ROUNDS = 15
# A graph's first run after another's finds a cold cache.
RUNS_PER_TURN = 3
# That does not matter to a run which takes longer than this.
LONG_RUN_SECONDS = 0.25


def runner(content: Content, feeds: Arrays, device: str = "cpu", threads: int = 1) -> Callable[[], None]:
    """Return a function that runs the graph once, with inputs and outputs that stay on the device."""
    return bound(timed_session(content, device, threads), feeds, device, shared={})


def timed_session(content: Content, device: str, threads: int) -> ort.InferenceSession:
    """Load a graph with onnxruntime's default options, apart from its threads."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = FATAL_ONLY
    # The threads of a session that has had its turn would take the cores of the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if device == "cuda":
        ort.preload_dlls()
    providers = [(CUDA, {"use_tf32": "0"})] if device == "cuda" else [CPU]
    return ort.InferenceSession(content, options, providers, enable_fallback=False)


def bound(
    session: ort.InferenceSession, feeds: Arrays, device: str, shared: Mapping[str, str]
) -> Callable[[], None]:
    """Return a function that runs a session. `shared` names the input that each such output writes into."""
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(array, device) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        if output.name in shared:
            binding.bind_ortvalue_output(output.name, values[shared[output.name]])
        else:
            binding.bind_output(output.name, device)

    def run(_keeps_inputs_alive: object = values) -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return run


def median_seconds(
    runners: Mapping[str, Callable[[], None]], duration: float, min_rounds: int = MIN_ROUNDS
) -> dict[str, float]:
    """Time the runners in shuffled turns for at least `duration` seconds, and return each one's median."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    shuffler = random.Random(0)
    rounds = 0
    end = time.perf_counter() + duration
    while rounds < min_rounds or time.perf_counter() < end:
        rounds += 1
        for name in shuffler.sample(list(runners), len(runners)):
            for _ in range(RUNS_PER_TURN):
                start = time.perf_counter()
                runners[name]()
                samples[name].append(time.perf_counter() - start)
                if samples[name][-1] > LONG_RUN_SECONDS:
                    break
    return {name: statistics.median(times) for name, times in samples.items()}
