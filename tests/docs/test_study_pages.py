"""Each study's page has an example that loads, and names every setting."""

import re

import pytest

from factcurve.studies import forecast, forgetting, load_study, memorize, select
from tests.docs.stand_ins import blocks, find_page

CONFIGS = {
    "memorize": memorize.MemorizeConfig,
    "forgetting": forgetting.ForgettingConfig,
    "forecast": forecast.ForecastConfig,
    "select": select.SelectConfig,
}


@pytest.mark.parametrize("study", CONFIGS)
def test_the_example_config_loads(study, tmp_path):
    example = next(text for language, text in blocks(find_page(f"{study}.md")) if language == "yaml")
    (tmp_path / "study.yaml").write_text(example, encoding="utf-8")
    assert load_study(CONFIGS[study], tmp_path / "study.yaml").out == tmp_path / "runs/example"


@pytest.mark.parametrize("study", CONFIGS)
def test_every_key_is_named(study):
    schema = CONFIGS[study].model_json_schema()
    # Sections that the page leaves to another.
    elsewhere = {"ModelConfig", "TextSource"} if study == "memorize" else {"ModelConfig", "LoraSettings"}
    sections = [schema, *(section for name, section in schema["$defs"].items() if name not in elsewhere)]
    keys = {key for section in sections for key in section.get("properties", ())}
    page = find_page(f"{study}.md")
    text = page.read_text(encoding="utf-8") + page.with_name("README.md").read_text(encoding="utf-8")
    code = " ".join(match[1] for match in re.findall(r"(```|`)(.+?)\1", text, re.DOTALL))
    assert keys <= set(re.findall(r"\w+", code))
