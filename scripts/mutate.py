"""Edits right files at random, labels each edit with onnxruntime, and counts `check`'s wrong verdicts.

python scripts/mutate.py --seed 7 --count 2000 --jobs 2 --keep FOLDER

A miss is reproduced by its seed, base and index: --seed 7 --base llama-dynamo --index 123.
The exit status is 1 on a wrong pass, a crash, or false alarms on more than 1% of the right mutants.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from mutation import trials
from mutation.bases import corpus_bases, exported_bases
from mutation.mutants import KINDS, Mutant
from mutation.oracle import Label
from mutation.trials import CRASH, FALSE_ALARM, WEIGHTS_PASS, WRONG_PASS, Answer

MOST_FALSE_ALARMS = 0.01
MOST_SECONDS = 180
MISSES = (WRONG_PASS, FALSE_ALARM, CRASH)
LABELS = ("right", "wrong", "unclear")
DIED = f"the process died, or took over {MOST_SECONDS} s"


@dataclass(frozen=True)
class Result:
    mutant: Mutant
    outcome: str
    oracle_seconds: float = 0
    check_seconds: float = 0


def with_time_limit(function: Callable[..., Any], *arguments: Any) -> Any:
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker(threading.local):
    """Gives each thread a process, since a mutant can kill onnxruntime. A dead one is replaced."""

    pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the function's result, or None if its process died."""
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(with_time_limit, function, *arguments).result()
        except BrokenProcessPool:
            self.pool = None
            return None


class Run:
    def __init__(self, seed: int, folder: Path) -> None:
        self.seed = seed
        self.mutants = folder / "mutants"
        self.mutants.mkdir(parents=True, exist_ok=True)
        self.worker = Worker()

    def ask(self, base: Path, path: Path) -> Answer:
        return self.worker.call(trials.ask_check, base, path) or Answer("crashed", DIED)

    def base_passes(self, base: Path) -> bool:
        answer = self.ask(base, base / "model.onnx")
        if answer.name != "passed":
            print(f"The base {base.name} {answer.name} unedited: {one_line(answer.message)}", flush=True)
        return answer.name == "passed"

    def trial(self, base: Path, index: int) -> Result:
        path = self.mutants / f"{self.seed}-{index}-{base.name}.onnx"
        place = f"--seed {self.seed} --base {base.name} --index {index}"
        start = time.perf_counter()
        mutant = self.worker.call(trials.write_mutant, base, self.seed, index, path)
        if mutant is None:
            print(f"no label: {place} | {DIED}", flush=True)
            return Result(Mutant("", "", label=Label("unclear", DIED)), trials.UNCLEAR)
        labelled = time.perf_counter()
        answer = self.ask(base, path)
        outcome = trials.outcome_of(mutant, answer)
        if outcome in MISSES:
            parts = [place, mutant.kind, mutant.description, mutant.label.reason, answer.message]
            print(f"{outcome}: {' | '.join(one_line(part) for part in parts if part)}", flush=True)
        else:
            path.unlink()
        return Result(mutant, outcome, labelled - start, time.perf_counter() - labelled)


def one_line(text: str) -> str:
    return " ".join(text.split())[:300]


def counts_of(results: list[Result]) -> Counter[str]:
    counts = Counter(result.mutant.label.name for result in results)
    counts.update(result.outcome for result in results if result.outcome != trials.UNCLEAR)
    return counts


def print_table(results: list[Result]) -> None:
    columns = [*LABELS, WRONG_PASS, WEIGHTS_PASS, FALSE_ALARM, CRASH]
    print(f"\n{'kind':16}" + "".join(f"{column:>14}" for column in columns))
    for kind in (*KINDS, "all"):
        counts = counts_of([result for result in results if kind in (result.mutant.kind, "all")])
        print(f"{kind:16}" + "".join(f"{counts[column]:14}" for column in columns))
    oracle_seconds = sum(result.oracle_seconds for result in results) / len(results)
    check_seconds = sum(result.check_seconds for result in results) / len(results)
    print(f"\nA mutant took {oracle_seconds:.2f} s to draw and label, and {check_seconds:.2f} s to check.")


def gather_bases(options: argparse.Namespace, parent: Path) -> list[Path]:
    from_corpora = []
    for corpus in options.corpus:
        folders, left_out = corpus_bases(corpus, parent)
        from_corpora += folders
        for name, reason in left_out.items():
            print(f"Left out {name}: {one_line(reason)}.")
    if not options.base:
        return exported_bases(parent) + from_corpora
    return exported_bases(parent, options.base)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, help="the number of mutants")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument(
        "--corpus", type=Path, action="append", default=[], help="a folder with further bases"
    )
    parser.add_argument("--keep", type=Path, help="keep the bases for the next run, and the missed mutants")
    parser.add_argument("--base", action="append", help="use only the named bases")
    parser.add_argument("--index", type=int, action="append", help="draw only these mutants")
    options = parser.parse_args()
    if options.count < 1 or options.jobs < 1:
        parser.error("--count and --jobs must be at least 1")
    return options


def main() -> int:
    options = parse_options()
    indices = options.index or range(options.count)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as threads:
        folder = options.keep or Path(scratch)
        bases = gather_bases(options, folder / "bases")
        run = Run(options.seed, folder)
        # The mutants of a base that fails would all fail, which shows nothing about them.
        passes = list(threads.map(run.base_passes, bases))
        drawn = [(bases[index % len(bases)], index) for index in indices if passes[index % len(bases)]]
        results = list(threads.map(lambda pair: run.trial(*pair), drawn))
    if results:
        print_table(results)
    if not all(passes):
        print(f"{passes.count(False)} bases failed unedited, so their mutants were not drawn.")
    counts = counts_of(results)
    has_many_alarms = counts[FALSE_ALARM] > MOST_FALSE_ALARMS * counts["right"]
    return int(bool(counts[WRONG_PASS] or counts[CRASH] or has_many_alarms or not all(passes)))


if __name__ == "__main__":
    sys.exit(main())
