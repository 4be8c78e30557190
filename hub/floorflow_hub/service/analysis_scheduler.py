"""Decides when the pattern analysis runs, and stores its results."""

import logging
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from floorflow_hub.pipeline.alerts import AlertCondition, evaluate_analysis_condition
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.storage.patterns import save_pattern_results
from floorflow_hub.storage.series import load_active_series_by_id

from .analysis_process import REPORT_TASK
from .analysis_worker import AnalysisResponse, AnalysisWorker

log = logging.getLogger("floorflow.hub")


class AnalysisScheduler:
    """Runs one analysis at a time: at startup, and whenever the stored results are outdated."""

    def __init__(self, pipeline: SitePipeline, data_directory: Path, *, is_enabled: bool) -> None:
        """Unless `is_enabled`, no analysis is ever requested, and no process is started."""
        self._pipeline = pipeline
        self._data_directory = data_directory
        self._is_enabled = is_enabled
        self._create_worker()

    @property
    def is_idle(self) -> bool:
        """Whether no analysis is due, running or waiting to be stored."""
        return not (self._is_due or self.worker.is_busy or self._pending_results)

    def evaluate_conditions(self) -> Iterator[AlertCondition]:
        """Yield an alert condition for each area's analysis, and one for the report."""
        settings = self._pipeline.settings
        outcomes = self.worker.outcomes
        for name in settings.area_names:
            yield evaluate_analysis_condition("Analysis failed", name, outcomes, name)
        yield evaluate_analysis_condition("Report failed", settings.name, outcomes, REPORT_TASK)

    def invalidate_results(self) -> None:
        """Schedule another analysis, to start after any that is running."""
        self._is_due = self._is_enabled

    def restart_if_settings_changed(self) -> None:
        """Replace the worker and discard its results, unless only feeds or alerts have changed."""
        if self._pipeline.settings.strip_feeds_and_alerts() != self._worker_settings:
            self.close()
            self._create_worker()

    def run_step(self, *, may_start: bool) -> bool:
        """Store one area's results, or start a due analysis. Return whether it stored any."""
        pipeline = self._pipeline
        now = pipeline.clock.get_monotonic_time()
        self._pending_results += self.worker.poll_results(now)
        self._is_due |= self.worker.needs_rerun
        if self._pending_results:
            series_id, results = self._pending_results.pop()
            series = load_active_series_by_id(pipeline.database, pipeline.settings).get(series_id)
            if series:
                pipeline.finalizer.trainer.refit_layout_if_better(series, results.overall_map)
                for event in save_pattern_results(series, results):
                    start = datetime.fromtimestamp(event.start_time, pipeline.settings.tzinfo)
                    # No summary: it can describe one person, and the log has its own retention.
                    log.warning("rare event in %s at %s", results.area_name, f"{start:%F %R}")
                return True
        elif self._is_due and may_start and not self.worker.is_busy:
            self._is_due = False
            self.worker.request_analysis(now, pipeline.clock.get_utc_time())
        return False

    def close(self) -> None:
        self.worker.close()

    def _create_worker(self) -> None:
        """Create a worker for the pipeline's settings, and schedule its first analysis."""
        self._worker_settings = self._pipeline.settings.strip_feeds_and_alerts()
        self.worker = AnalysisWorker(self._pipeline.settings, self._data_directory)
        self._pending_results: AnalysisResponse = []
        self.invalidate_results()
