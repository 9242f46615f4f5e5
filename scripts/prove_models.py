"""Lists each model type of the installed transformers that uses RoPE as proven, refused or wrong.

    python scripts/prove_models.py [MODEL_TYPE...] [--only rope|backbone] [--page docs/models.md]

Proven: `verify` passes on the type's default config, which diffs the exported graph against upstream's
attention. The row must also hold under each of VARIATIONS, or the variation must be refused.
A small model of each text and vision type then goes through `backbone`, and is passing, refused or failing.
One that passes on its outputs alone, without the `attention` evidence, is named on standard error.
"""

import argparse
import json
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from small_configs import default_config, document_of, small_document

import rope_export
from rope_export.core.float64 import angles_of, phasors_of, rotate
from rope_export.sources.families import families, part_family, refusals
from rope_export.sources.model_config import Part
from rope_export.sources.upstream.oracle import oracle_of
from rope_export.sources.variant import Variant
from rope_export.system.workers import Worker, WorkerLostError, core_count, run_all

VARIATIONS = (
    {"partial_rotary_factor": 0.5},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
)
NEITHER_TEXT_NOR_VISION = re.compile(
    r"audio|asr|speech|tts|codec|talker|transcribe|wav2vec|voxtral|timesfm|esmfold|omni_dit"
    r"|^(clvp|csm|dia_|mimi|moonshine|moshi|musicflamingo|seamless)"
)
MAX_SECONDS = 180
# A model refuses the one that is not for it. The length is over one of a delta rule's chunks.
FIXED_SIZES = {"length": 80}, {"grid": "4x8"}
_workers: list[Worker] = []
MAX_REASON = 170
# For each table: its verdicts, and the heading of the column that explains each.
VERDICTS = {
    "rope": {"proven": "Family", "refused": "Reason", "wrong": "Finding"},
    "backbone": {"passing": "Sizes", "refused": "Reason", "failing": "Finding"},
}


def rope_types() -> list[str]:
    classes = transformers.CONFIG_MAPPING.values()
    declared = {each.model_type for each in classes if "rope_parameters" in each.__dataclass_fields__}
    return sorted(declared | families().keys() | refusals().keys())


def write_config(model_type: str, folder: Path, variation: dict[str, Any] | None = None) -> tuple[Path, str]:
    """The file, and the name of the part that the type itself stands for."""
    config = default_config(model_type)
    document = document_of(config)
    parameters = document.get("rope_parameters") or {}
    for table in [value for value in parameters.values() if isinstance(value, dict)] or [parameters]:
        table |= variation or {}
    path = folder / f"{model_type}.json"
    path.write_text(json.dumps(document), "utf-8")
    return path, Part((), config, document).name


def algebra_agrees(variant: Variant) -> bool:
    """Without an export, since the default config has shown that the graph follows the algebra."""
    assert variant.upstream is not None
    rope = variant.rope
    if rope.kind == "grid":
        return True
    positions = np.array([[[1, 2, 9]], [[9, 1, 2]], [[2, 9, 1]]])[: rope.axis_count]
    phasors = phasors_of(rope, angles_of(rope, positions * 1.0, 10))
    return all(
        np.allclose(rotate(rope.layout, seen.before[name], phasors), seen.after[name], 1e-4, 1e-4)
        for seen in oracle_of(variant.upstream).observe(positions, None, variant.upstream.layers).values()
        for name in "qk"
    )


def judge(model_type: str) -> tuple[str, str, str]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        try:
            family = part_family(model_type)
            path, part = write_config(model_type, Path(folder))
            report = rope_export.verify(path, part=part, dtype="fp32")
        except rope_export.RequestError as error:
            return model_type, "refused", refusals().get(model_type) or error.cause.replace(folder, "")
        if not report.passed:
            return model_type, "wrong", report.findings[0].message
        for variation in VARIATIONS:
            try:
                variants = rope_export.load(write_config(model_type, Path(folder), variation)[0], part=part)
            except rope_export.RequestError:
                continue
            if not all(map(algebra_agrees, variants)):
                return model_type, "wrong", f"with {variation}"
    return model_type, "proven", family.name


def judge_whole(model_type: str) -> tuple[str, str, str]:
    """With dynamic sizes, or else with fixed ones."""
    document = small_document(model_type)
    if grid := document.pop("grid", None):
        verdict, detail = _backbone(model_type, document, grid=grid)
        return model_type, verdict, detail or "Fixed: the model takes one grid"
    verdict, detail = _backbone(model_type, document)
    if verdict == "passing":
        return model_type, verdict, "Dynamic"
    for size in FIXED_SIZES:
        if _backbone(model_type, document, **size)[0] == "passing":
            return model_type, "passing", f"Fixed. With dynamic sizes: {detail.partition(': ')[0]}"
    return model_type, verdict, detail


def _backbone(model_type: str, document: dict[str, Any], **size: Any) -> tuple[str, str]:
    """In a worker that can be stopped. An export that is interrupted leaves torch unusable."""
    worker = _workers.pop() if _workers else Worker()
    try:
        result = worker.call(partial(_outcome, model_type, document, **size), timeout=MAX_SECONDS)
    except WorkerLostError as error:
        worker.stop()
        return "failing", str(error).partition(". ")[0].rstrip(".")
    _workers.append(worker)
    verdict, detail = result
    if verdict == "passing" and detail:
        print(f"{model_type} passes without attention: {detail}", file=sys.stderr, flush=True)
    return verdict, "" if verdict == "passing" else detail


def _outcome(model_type: str, document: dict[str, Any], **size: Any) -> tuple[str, str]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(document), "utf-8")
        try:
            report = rope_export.backbone(
                folder, part=Part((), default_config(model_type), document).name, **size
            )
        except rope_export.RequestError as error:
            return "refused", error.cause.replace(f"{folder}: ", "").replace(folder, "")
    gaps = [each.reason for each in report.not_checked if each.what == "attention"]
    errors = [f"{each.code}: {each.message}" for each in report.findings if each.severity == "error"]
    return ("passing", "".join(gaps)) if report.passed else ("failing", errors[0])


def table(results: list[tuple[str, str, str]], totals: str, verdicts: dict[str, str]) -> str:
    text = f"\n\n{totals}\n"
    for verdict, heading in verdicts.items():
        rows = defaultdict(list)
        for model_type, _, detail in (result for result in results if result[1] == verdict):
            rows[textwrap.shorten(detail, MAX_REASON, placeholder=" ...").replace("|", r"\|")].append(
                model_type
            )
        if rows:
            text += f"\n### {verdict.title()}\n\n| {heading} | Model types |\n|---|---|\n"
            text += "".join(f"| {detail} | {', '.join(rows[detail])} |\n" for detail in sorted(rows))
    return f"{text}\n"


def _printed(row: tuple[str, str, str]) -> tuple[str, str, str]:
    print(*row, flush=True)
    return row


def prove(kind: str, model_types: list[str], page: Path | None) -> bool:
    if kind == "backbone":
        model_types = [each for each in model_types if not NEITHER_TEXT_NOR_VISION.search(each)]
    if kind == "rope":
        results = run_all(judge, model_types, core_count(), _printed)
    else:
        with ThreadPoolExecutor(core_count()) as threads:
            results = list(threads.map(lambda each: _printed(judge_whole(each)), model_types))
        for worker in _workers:
            worker.stop()
    verdicts = [verdict for _, verdict, _ in results]
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in VERDICTS[kind])
    totals = f"transformers {transformers.__version__}, {len(results)} types: {counts}."
    print(totals)
    if page:
        start = f"<!-- scripts/prove_models.py writes the {kind} table -->"
        end = "<!-- end of the table -->"
        before, _, rest = page.read_text("utf-8").partition(start)
        after = rest.partition(end)[2]
        page.write_text(before + start + table(results, totals, VERDICTS[kind]) + end + after, "utf-8")
    return "wrong" not in verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--only", choices=VERDICTS, help="one of the two tables")
    parser.add_argument("--page", type=Path, help="rewrite the tables in this page")
    arguments = parser.parse_args()
    kinds = [arguments.only] if arguments.only else VERDICTS
    held = [prove(kind, arguments.model_types or rope_types(), arguments.page) for kind in kinds]
    return int(not all(held))


if __name__ == "__main__":
    # Worker processes find `judge` by its module's name, which cannot be __main__.
    from prove_models import main as named_main

    sys.exit(named_main())
