"""The last step of `check`, `fix` and `backbone`: from a file that has been read to its verdict."""

from collections.abc import Callable

from rope_export.request.gate import Gate
from rope_export.verdict.obligations import Command
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import Report
from rope_export.verification.file_range import reach_outcomes
from rope_export.verification.whole_file import WholeFile


def verify_file(
    command: Command,
    gate: Gate,
    whole: WholeFile,
    observed: Observations,
    run: Callable[[], Observations] | None = None,
) -> Report:
    """Gather the rest of the evidence on a whole file, and judge it.

    Args:
        command: Decides what must be shown.
        gate: What the file is held to.
        whole: The file, with its RoPE and attention layers already read.
        observed: What the earlier steps found, the target's rules included. The new evidence is added to it.
        run: Runs the file on the first provider, if the command needs more than `whole.examine_runs`.
    """
    observed.extend(whole.examine_rope())
    if whole.devices:
        runs = (run or whole.examine_runs)()
        observed.extend(runs)
        observed.extend(whole.examine_on_devices(runs))
    # `backbone` leaves large angles only where the target computes them in fp32, so they need no warning.
    if whole.against.has_rope and (gate.fp16_device or command != "backbone"):
        observed.extend(whole.examine_angles(gate.fp16_device))
    if whole.against.has_rope:
        observed.outcomes += reach_outcomes(gate.max_position, observed.outcomes)

    further = whole.devices.further if whole.devices else ()
    return gate.judge(
        command, observed, whole.subject, further, whole.against, rope_only=whole.devices is None
    )
