"""Says what a run is doing. The command line shows it; in Python it is a log record at INFO."""

import logging

LOGGER = logging.getLogger("rope_export.stages")


def stage(activity: str) -> None:
    """Announce the activity that the run is starting."""
    LOGGER.info("%s", activity)
