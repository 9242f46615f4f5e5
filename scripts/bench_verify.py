"""What verification costs: its time over the bare exports of the same graphs, and its peak memory.

python scripts/bench_verify.py [BUILT-IN...]
"""

import resource
import subprocess
import sys
import time

from rope_export.core.position_range import PositionRange

LARGE = (
    ("dinov3-vits16", "--grid", "200x200"),
    ("llama-3.1", "--length", "131072"),
    ("gemma-3", "--length", "131072"),
)


def bare_exports(names: list[str]) -> float:
    """The seconds spent inside torch.onnx.export alone, one call after another."""
    import torch

    from rope_export.core.dtypes import DTYPES
    from rope_export.core.targets import parse_target
    from rope_export.graphs.build import plan_arguments
    from rope_export.graphs.module import RopeModule
    from rope_export.graphs.plan import Plan
    from rope_export.graphs.quiet import quiet_exporter
    from rope_export.sources.resolve import load_builtin
    from rope_export.sources.spec_file import builtin_texts

    seconds = 0.0
    for variant in (variant for name in names or builtin_texts() for variant in load_builtin(name)):
        for dtype in DTYPES:
            plan = Plan(
                variant, parse_target("portable"), "apply", dtype, PositionRange.to_build(variant.rope).last
            )
            module = RopeModule(plan)
            arguments = plan_arguments(plan)
            with quiet_exporter():
                start = time.perf_counter()
                torch.onnx.export(module, **arguments)
                seconds += time.perf_counter() - start
    return seconds


def verify(*arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "rope_export", "verify", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    for arguments in LARGE:
        verify(*arguments)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        print(f"verify {' '.join(arguments)}: the largest process so far took {peak / 1e9:.2f} GB")
    whole = verify(*sys.argv[1:])
    bare = bare_exports(sys.argv[1:])
    print(f"verify {whole:.0f} s, bare exports {bare:.0f} s: a ratio of {whole / bare:.2f}")


if __name__ == "__main__":
    main()
