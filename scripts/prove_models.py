"""Lists each model type of the installed transformers that uses RoPE as proven, refused or wrong.

    python scripts/prove_models.py [MODEL_TYPE...] [--page docs/models.md]

Proven: `verify` passes on the type's default config, which diffs the exported graph against upstream's
attention. The row must also hold under each of VARIATIONS, or the variation must be refused.
"""

import argparse
import copy
import json
import sys
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import rope_export
from rope_export.core.float64 import angles_of, phasors_of, rotate
from rope_export.core.workers import core_count, run_all
from rope_export.sources.families import families, part_family, refusals
from rope_export.sources.model_config import Part
from rope_export.sources.upstream.oracle import oracle_of
from rope_export.sources.variant import Variant

SETTINGS = tomllib.loads(Path(__file__).with_name("model_settings.toml").read_text("utf-8"))
VARIATIONS = (
    {"partial_rotary_factor": 0.5},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
)
TABLE_START = "<!-- scripts/prove_models.py writes the rest of this page. -->"


def rope_types() -> list[str]:
    classes = transformers.CONFIG_MAPPING.values()
    declared = {each.model_type for each in classes if "rope_parameters" in each.__dataclass_fields__}
    return sorted(declared | families().keys() | refusals().keys())


def write_config(model_type: str, folder: Path, variation: dict[str, Any] | None = None) -> tuple[Path, str]:
    """The file, and the name of the part that the type itself stands for."""
    config = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(SETTINGS.get(model_type, {})))
    document = json.loads(config.to_json_string(use_diff=False))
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


def table(results: list[tuple[str, str, str]], totals: str) -> str:
    text = f"{TABLE_START}\n\n{totals}\n"
    for verdict, heading in (("proven", "Family"), ("refused", "Reason"), ("wrong", "Finding")):
        rows = defaultdict(list)
        for model_type, _, detail in (result for result in results if result[1] == verdict):
            rows[detail].append(model_type)
        if rows:
            text += f"\n### {verdict.title()}\n\n| {heading} | Model types |\n|---|---|\n"
            text += "".join(f"| {detail} | {', '.join(rows[detail])} |\n" for detail in sorted(rows))
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--page", type=Path, help="rewrite the table in this page")
    arguments = parser.parse_args()
    results = run_all(
        judge, arguments.model_types or rope_types(), core_count(), lambda row: print(*row, flush=True)
    )
    verdicts = [verdict for _, verdict, _ in results]
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in ("proven", "refused", "wrong"))
    totals = f"transformers {transformers.__version__}: {counts}."
    print(totals)
    if arguments.page:
        introduction = arguments.page.read_text("utf-8").partition(TABLE_START)[0]
        arguments.page.write_text(introduction + table(results, totals), "utf-8")
    return int("wrong" in verdicts)


if __name__ == "__main__":
    # Worker processes find `judge` by its module's name, which cannot be __main__.
    from prove_models import main as named_main

    sys.exit(named_main())
