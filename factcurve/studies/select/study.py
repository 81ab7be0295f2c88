"""The whole study, from its settings to its report."""

import logging

from analysis.report.types import Report
from factcurve.studies.conventions import with_stored_settings
from factcurve.studies.select import report, selecting
from factcurve.studies.select.config import SelectConfig
from factcurve.studies.select.evaluation import Evaluator
from injection.models import resolve_model

logger = logging.getLogger("factcurve")


def run(config: SelectConfig, *, evaluate: bool = False) -> Report:
    """Run or resume the study in `config.out`, and write its report there."""
    if config.evaluate:
        train = with_stored_settings(config.evaluate.train, config.out, "evaluate.train")
        config = config.model_copy(update={"evaluate": config.evaluate.model_copy(update={"train": train})})
    with selecting.open_folder(config) as folder:
        tokenizer = resolve_model(config.model).tokenizer()
        evaluator = Evaluator(config, tokenizer) if evaluate else None
        survey = selecting.survey_corpus(config, tokenizer, evaluator.texts if evaluator else ())
        if evaluator:
            evaluator.prepare(survey)
        outcome = selecting.select(config, folder, survey)
        trained = evaluator.run(folder, outcome) if evaluator else None
        summary = report.summarise(outcome, trained, evaluator.warnings if evaluator else [])
        logger.info(f"Corpora, for `factcurve run`: {config.out / selecting.SELECTIONS}")
        return folder.save(report.study_report(config, outcome, summary))
