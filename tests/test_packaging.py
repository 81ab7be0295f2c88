import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.interface import missing

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "factcurve_core": set(),
    "fictional_knowledge": {"factcurve_core"},
    "probes": {"factcurve_core", "fictional_knowledge"},
    "injection": {"factcurve_core", "fictional_knowledge", "probes"},
    "analysis": {"factcurve_core", "fictional_knowledge", "probes"},
    "factcurve": {"factcurve_core", "fictional_knowledge", "probes", "injection", "analysis"},
}


def import_graph(root, packages):
    """Every import of each module, also inside functions and under TYPE_CHECKING."""
    paths = [path for package in packages for path in (root / package).rglob("*.py")]
    modules = {
        ".".join(p.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): p for p in paths
    }
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                full = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {own if own in modules else node.module for own in full}
    return graph


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    forbidden = set(MAY_IMPORT) - MAY_IMPORT[package] - {package}
    forbidden |= {"torch"} if package in ("analysis", "fictional_knowledge") else set()
    for name, imported in import_graph(ROOT, [package]).items():
        assert not forbidden & {other.partition(".")[0] for other in imported}, name
        assert not (
            name.startswith("analysis.stats") and any("analysis.report" in other for other in imported)
        )


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph(ROOT, MAY_IMPORT)
    assert set(graph) <= set(graphlib.TopologicalSorter(graph).static_order())


def test_a_circle_through_a_function_would_be_found(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from p import b")
    (tmp_path / "p/b.py").write_text("def f():\n    from p.a import x")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path, ["p"])).prepare()


def test_the_wheel_holds_every_source_and_data_file(tmp_path):
    source = tmp_path / "source"
    for folder in (*MAY_IMPORT, "data"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {f"factcurve/{name}" if name.startswith("data/") else name for name in expected}


@pytest.mark.parametrize(
    "released", sorted((ROOT / "tests/fixtures").glob("interface-*.txt")), ids=lambda p: p.stem
)
def test_every_flag_key_and_name_of_a_released_manual_is_still_there(released):
    assert missing(released.read_text(encoding="utf-8").splitlines()) == []


def test_a_lost_flag_key_or_name_would_be_found():
    lost = [
        "factcurve analyze --gone",
        "run: train.gone",
        "python: probes.gone",
        "python: probes.ProbeLog.gone",
        "python: probes.read_log(_, gone=)",
        "python: fictional_knowledge.check_facts(_, _, _)",
    ]
    assert missing(lost) == lost
