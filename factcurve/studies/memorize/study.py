"""The whole study, from its settings to its report."""

from analysis.report.types import Report
from factcurve.studies.conventions import with_stored_settings
from factcurve.studies.memorize import report, results, units
from factcurve.studies.memorize.config import MemorizeConfig


def run(config: MemorizeConfig) -> Report:
    """Run or resume the study in `config.out`, and write its report there."""
    config = config.model_copy(update={"train": with_stored_settings(config.train, config.out)})
    with units.open_folder(config) as folder:
        outcome = units.run_study(config, folder)
        summary = results.summarise(config, outcome, results.write_logs(outcome, folder))
        return folder.save(report.study_report(config, outcome, summary))
