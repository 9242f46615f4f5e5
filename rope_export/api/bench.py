"""`bench`: time our graphs beside the stock export."""

from typing import Any

from rope_export.jobs.timing import plan_races, run_race
from rope_export.request.options import BenchOptions
from rope_export.sources.resolve import Source
from rope_export.system.api_lock import exclusive
from rope_export.verdict.results import Report, combined


@exclusive
def bench(*sources: Source, **keywords: Any) -> Report:
    """Verify and time the portable and fused graphs of each RoPE.

    Args:
        *sources: Built-ins' names, spec files, configs or Hugging Face ids. With none, the standard work.
        **keywords: The command's options.

    Returns:
        A report whose `timings` has a row for each graph.

    Raises:
        RequestError: The request is bad, or the `bench` extra is not installed.
    """
    options = BenchOptions(sources, **keywords)
    races = plan_races(options)
    reports = []
    for done, jobs in enumerate(races):
        if options.progress:
            options.progress(done, len(races))
        reports.append(run_race(jobs, options.seconds))
    return combined(reports)
