"""`bench`: time our graphs beside the stock export."""

from typing import Any

from rope_export.jobs.timing import plan_races
from rope_export.request.options import BenchOptions
from rope_export.sources.resolve import Source
from rope_export.system.api_lock import exclusive
from rope_export.verdict.results import Report, combined


@exclusive
def bench(*sources: Source, **keywords: Any) -> Report:
    """Verify our graphs of each model or RoPE, and time them beside the stock export.

    Args:
        *sources: Whole models, as folders, Hugging Face ids or `file.py:function`; or RoPEs, as built-ins'
            names, spec files or configs. With none, the standard RoPEs.
        **keywords: The command's options.

    Returns:
        A report whose `timings` has a row for each graph.

    Raises:
        RequestError: The request is bad, or the `bench` extra is not installed.
    """
    options = BenchOptions(sources, **keywords)
    races = plan_races(options)
    reports = []
    for done, race in enumerate(races):
        if options.progress:
            options.progress(done, len(races))
        reports.append(race())
    return combined(reports)
