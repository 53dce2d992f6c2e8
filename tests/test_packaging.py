"""Installing the package, and importing it."""

import ast
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ttahooks
from ttahooks import tools

ROOT = Path(__file__).parent.parent
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
ONE_CALL = """
import pathlib, torch, ttahooks
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
with ttahooks.adapt(model, recipe="cotta") as tta:
    model(torch.rand(8, 3, 8, 8))
print(pathlib.Path(ttahooks.__file__).parents[1], tta.metrics["updated"])
"""


def python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, **options)


def test_importing_loads_no_optional_package():
    loaded = python("-c", "import sys, ttahooks; print(*sys.modules)").split()
    assert not {"wandb", "matplotlib", "timm", "transformers", "lightning", "sklearn", "skimage"} & set(loaded)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_quickstart_runs_outside_the_checkout(tmp_path, way):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "ttahooks", project / "ttahooks", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if way == "wheel":
        python("-m", "pip", "wheel", *OFFLINE, project, cwd=tmp_path)
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
            subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
        url = f"git+{project.as_uri()}"
    python("-m", "pip", "install", *OFFLINE, "--target", site, url)
    assert (site / "ttahooks" / "py.typed").is_file()

    environment = os.environ | {"PYTHONPATH": str(site)}
    if way == "git":  # The files are the wheel's, so one call shows as much as the whole script.
        assert python("-c", ONE_CALL, cwd=tmp_path, env=environment).split() == [str(site), "1.0"]
        return
    table = python(shutil.copy(ROOT / "examples" / "quickstart.py", tmp_path), cwd=tmp_path, env=environment)
    before, cotta, auto = map(float, table.splitlines()[-1].split()[1:])
    assert max(cotta, auto) < before / 2


def imports(path):
    """The package's modules that a file imports, with the names, those for type checking included."""
    nodes = ast.walk(ast.parse(path.read_text("utf-8")))
    found = [(n.module, a.name) for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names]
    found = [(f"ttahooks.{name}" if module == "ttahooks" else module, name) for module, name in found]
    return [(module, name) for module, name in found if module.startswith("ttahooks")]


def test_imports_run_one_way():
    layers = [
        "evaluation",
        "fitting",
        "api",
        "recipes",
        "engine",
        "guard",
        "pieces",
        "tools",
        "snapshots",
        "control",
        "views",
        "protocol",
        "policy",
        "estimators",
        "outputs",
        "runtime",
        "replay",
        "trees",
        "errors",
    ]
    independent = {"engine": {"guard", "pieces"}, "guard": {"pieces"}}
    graph = {}
    for path in ROOT.glob("ttahooks/**/*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        graph[".".join(parts).removesuffix(".__init__")] = {
            f"{module}.{name}" if (ROOT / module.replace(".", "/") / f"{name}.py").exists() else module
            for module, name in imports(path)
        }
        if parts[1] != "__init__":
            allowed = set(layers[layers.index(parts[1]) :]) - independent.get(parts[1], set())
            assert {module.split(".")[1] for module, _ in imports(path)} <= allowed, path
    TopologicalSorter(graph).prepare()  # Raises for a cycle.


def test_built_in_pieces_import_public_names_only():
    public = {"ttahooks.protocol": ttahooks.__all__, "ttahooks.tools": tools.__all__}
    for path in [*ROOT.glob("ttahooks/pieces/*.py"), *ROOT.glob("ttahooks/guard/*.py")]:
        for module, name in imports(path):
            assert (
                module.startswith(
                    (
                        "ttahooks.pieces",
                        "ttahooks.guard",
                        "ttahooks.control.monitor",
                        "ttahooks.estimators",
                        "ttahooks.policy",
                    )
                )
                or name in public[module]
            ), (path, name)
    assert len(tools.__all__) <= 22
