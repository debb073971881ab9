import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from graphlib import TopologicalSorter

import pytest

ALLOWED = {
    "core": set(),
    "components": {"core"},
    "envs": {"core"},
    "pipelines": {"core", "components", "envs"},
    "recipes": {"core", "components", "envs", "pipelines"},
}


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_point_one_way(root, folder):
    for path in (root / folder).rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        imported = set(re.findall(r"^\s*(?:from|import) commrl(?:\.| import )(\w+)", source, re.M))
        assert imported <= ALLOWED[folder] | {folder}, path


def test_the_wheel_is_whole_and_runs_outside_the_checkout(root, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ALLOWED:
        shutil.copytree(
            root / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    shipped = {
        f"commrl/{p.relative_to(source).as_posix()}" for p in source.rglob("*") if p.is_file()
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("commrl/")} == shipped
        wheel.extractall(site)

    # -S keeps the editable install out of sight; its dependencies come from PYTHONPATH.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    code = "from commrl.recipes.cli import main; print(main.__file__); main.main()"
    command = [
        sys.executable,
        "-S",
        "-c",
        code,
        "train",
        "gin",
        "beacon",
        "--frames",
        "1",
        "--out",
        "run",
    ]
    printed = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, text=True
    )
    assert printed.startswith(str(site))
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["length"] == 8


def test_no_file_imports_itself_in_a_circle(root):
    files = [path for folder in ALLOWED for path in (root / folder).rglob("*.py")]
    named = {
        ".".join(["commrl", *path.relative_to(root).with_suffix("").parts]).removesuffix(
            ".__init__"
        ): path
        for path in files
    }
    imports = {name: set() for name in named}
    for name, path in named.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                inner = f"{node.module}.{alias.name}"
                imports[name] |= {inner if inner in named else node.module} & named.keys()
    assert len(list(TopologicalSorter(imports).static_order())) == len(named) > 100
