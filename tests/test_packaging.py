import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "fictional_knowledge": set(),
    "probes": {"fictional_knowledge"},
    "injection": {"fictional_knowledge", "probes"},
    "analysis": {"fictional_knowledge", "probes"},
    "factcurve": {"fictional_knowledge", "probes", "injection", "analysis"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    forbidden = set(MAY_IMPORT) - MAY_IMPORT[package] - {package}
    forbidden |= {"torch"} if package in ("analysis", "fictional_knowledge") else set()
    for path in (ROOT / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        assert not forbidden & {name.partition(".")[0] for name in names}, path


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
