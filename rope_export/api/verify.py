"""`verify`: build graphs of the RoPE alone, run them, and compare them with float64 and transformers."""

from collections.abc import Sequence
from typing import Any

from rope_export.jobs.graph_batch import plan_verification, verify_all
from rope_export.request.options import VerifyOptions
from rope_export.sources.resolve import Source
from rope_export.system.api_lock import exclusive
from rope_export.verdict.results import Report, combined


@exclusive
def verify(*sources: Source | Sequence[Source], **keywords: Any) -> Report:
    """Verify the graph of every RoPE in `sources`, in every type. Nothing is written.

    Args:
        *sources: Built-ins' names, spec files, configs or Hugging Face ids. With none, every built-in.
        **keywords: The command's options.

    Returns:
        One report on every graph. It lists as `not_run` what the target cannot take and nobody named.

    Raises:
        RequestError: The request is bad, or the target cannot take a source or a type that was named.
    """
    names: list[Any] = []
    for source in sources:
        names += source if isinstance(source, list | tuple) else [source]
    options = VerifyOptions(names, **keywords)

    jobs, not_run = plan_verification(options)
    report = combined(verify_all(jobs, options.progress or (lambda done, total: None)))
    report.cases[:0] = not_run
    return report
