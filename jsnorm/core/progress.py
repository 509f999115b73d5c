"""Report the progress of long operations."""

from collections.abc import Callable

type ProgressCallback = Callable[[float, str], None]
"""Called with the fraction that is finished and a description of the current phase."""
type DataProgressCallback = Callable[[str, float], None]
"""The argument order of the exported `import_data` and `Suite`."""


def ignore_progress(fraction: float, phase: str) -> None:
    """Report nothing."""


def convert_data_callback(callback: DataProgressCallback | None) -> ProgressCallback:
    return (lambda fraction, phase: callback(phase, fraction)) if callback else ignore_progress


class StagedProgress:
    """Combines the stages of a run into one non-decreasing fraction."""

    def __init__(self, progress_callback: ProgressCallback) -> None:
        self._callback, self._stage_start, self._fraction = progress_callback, 0.0, 0.0

    def start_stage(self, end: float) -> ProgressCallback:
        """Return the callback of a stage that ends at the fraction `end` of the run."""
        start, self._stage_start = self._stage_start, end

        def report_progress(fraction: float, phase: str) -> None:
            self._fraction = max(self._fraction, start + fraction * (end - start))
            self._callback(self._fraction, phase)

        return report_progress

    def report_data_progress(self, phase: str, fraction: float) -> None:
        """A `DataProgressCallback` for work whose duration is unknown in advance."""
        self._callback(self._fraction, f"{phase} ({fraction:.0%})")
