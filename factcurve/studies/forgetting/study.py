"""The whole study, from its settings to its report."""

import logging

from analysis.report.types import Report
from factcurve.studies.conventions import with_stored_settings
from factcurve.studies.forgetting import grid, report
from factcurve.studies.forgetting.config import ForgettingConfig

logger = logging.getLogger("factcurve")


def run(config: ForgettingConfig) -> Report:
    """Run or resume the study in `config.out`, and write its report there."""
    config = config.model_copy(update={"train": with_stored_settings(config.train, config.out)})
    with grid.open_folder(config) as folder:
        runs = []
        for finished in grid.run_grid(config, folder):
            runs.append(finished)
            report.write_runs(config.out, runs)
        logger.info(f"Runs, for `factcurve fit-law`: {config.out / report.RUNS}")
        return folder.save(report.study_report(config, runs))
