"""Every `factcurve` command and Python example in the README and the manual, run as printed, at a small size."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
import yaml
from matplotlib.figure import Figure

from factcurve.recipes import OUTSIDE_FILES, copy_recipes
from injection import load_config, run
from tests.docs.stand_ins import ROOT, blocks, fill_hub_cache, write_files, write_recipes
from tests.fictional_knowledge.chat_server import serving

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Installing, building and benchmarks are not the product. The launchers run in test_deepspeed.py.
OTHER_PROGRAMS = ("pip", "python", "make", ".ci/run", "export", "torchrun", "deepspeed")
OWN_TESTS = {"trainers.md", "own-loop.md"}  # in test_own_loop.py
FEW_REQUESTS = ("--probes", "2", "--paraphrases", "2")


def commands(text):
    """Split a shell block into commands, which go on after a backslash or inside quotes."""
    pending = ""
    for line in text.replace("\\\n", " ").splitlines():
        try:
            words = shlex.split(pending := f"{pending}\n{line}", comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            yield words
    assert not pending


def examples(page):
    """Yield each Python block, each YAML block that names its file, and the words of each command."""
    if page.name in OWN_TESTS:
        return
    for language, text in blocks(page):
        if language == "python" or (language == "yaml" and re.match(r"# \S+\.yaml\n", text)):
            yield language, text
        elif language == "sh":
            for words in commands(text):
                assert words[0] in ("factcurve", *OTHER_PROGRAMS), words
                if words[0] == "factcurve":
                    yield language, words[1:]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root / "hub"))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        for module in ("factcurve.recipes", "factcurve.cli.training"):
            patch.setattr(f"{module}.shipped_folder", lambda: root / "recipes")
        patch.setattr(
            "analysis.report.drawing.chart_figure", lambda _: Figure((1, 1))
        )  # slow, and tested with each report
        fill_hub_cache(root / "hub")
        write_recipes(root / "recipes")
        copy_recipes(folder := root / "folder")
        write_files(folder)
        assert all((folder / name).is_file() for name in OUTSIDE_FILES), "`--fetch` would go to the network"
        for recipe in ("biographies.yaml", "demo.yaml", "run.yaml"):
            run(load_config(folder / recipe))
        shutil.copytree(folder / "runs/example", folder / "runs/olmo")
        yield folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples(page))], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_run(page, prepared, tmp_path, monkeypatch, cli):
    if page.name == "select.md":
        pytest.importorskip("en_core_web_sm", reason="needs: python -m spacy download en_core_web_sm")
    # A run's folder remembers its paths, so each page's copy takes the original's place.
    shutil.copytree(prepared, tmp_path / "untouched")
    monkeypatch.chdir(prepared)
    try:
        with serving(monkeypatch):
            names = {}  # a page's Python blocks go on from each other
            for language, example in examples(page):
                if language == "python":
                    run_python(example, names)
                elif language == "yaml":
                    edit_config(example)
                else:
                    run_command(example, cli)
    finally:
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(prepared)
        shutil.move(tmp_path / "untouched", prepared)


def test_the_notebook_runs(prepared, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    notebook = json.loads((ROOT / "data/tutorial.ipynb").read_text(encoding="utf-8"))
    names = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            assert not cell["outputs"]
            exec("".join(line for line in cell["source"] if not line.startswith("%")), names)
    result = names["result"]
    assert result.group("duplicate", "memorization").final_gain.known
    assert result._repr_html_().count("<li>") == len(result.findings) > 0
    assert Path("margin.pdf").is_file() and result.methods in capsys.readouterr().out


def run_python(code, names):
    if not names:
        name = "EleutherAI/pythia-14m"
        names["model"] = transformers.AutoModelForCausalLM.from_pretrained(name)
        names["tokenizer"] = transformers.AutoTokenizer.from_pretrained(name)
    exec(code, names)


def edit_config(text):
    """Put a block's sections into the file that its first line names, as a reader would."""
    path = Path(text.splitlines()[0].removeprefix("# "))
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | yaml.safe_load(text)))


def run_command(words, cli):
    words, saved = (words[:-2], Path(words[-1])) if ">" in words else (words, None)
    out = Path(words[words.index("--out") + 1]) if "--out" in words else None
    if words[:2] == ["facts", "generate"]:  # each example starts from nothing
        for earlier in Path().glob(f"{out.stem}.*"):
            earlier.unlink()
    if "openai" in words:
        words = [*words, *FEW_REQUESTS, *(() if "--complete" in words else ("-n", "1", "--words", "40"))]
    if "--seeds" in words:  # one shows as well as three that the command works
        words[words.index("--seeds") + 1] = "0"
    outcome = cli(*words)
    assert outcome.code == 0, f"{shlex.join(words)}\n{outcome.err}"
    assert outcome.json if "--json" in words else (outcome.out + outcome.err).strip()
    assert out is None or out.exists() != ("--dry-run" in words)
    assert all(Path(report).is_file() for report in re.findall(r"^Report: (.*)", outcome.err, re.MULTILINE))
    if saved:
        saved.write_text(outcome.out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_index_lists_every_guide_and_reference_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    for page in (*ROOT.glob("docs/guides/*.md"), *ROOT.glob("docs/reference/*.md")):
        assert f"({page.parent.name}/{page.name})" in index
