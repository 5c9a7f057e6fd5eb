"""Who may import whom. The rules read the source, and run none of it. A file that they do not name is still welcome."""

import ast
import graphlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick
ROOT = Path(__file__).parent.parent
SCRIPTS = {"train", "rollout", "guidance", "ppo", "merge", "sft", "play", "report"}
TORCH = {"torch", "transformers", "peft", "vllm"}  # and what stands on it

PATHS = [*ROOT.glob("*.py"), *ROOT.glob("envs/**/*.py"), *ROOT.glob("gtr_turbo/**/*.py")]
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in PATHS}


def top(module):
    return module.partition(".")[0]


def imports(module, within=None):
    """The modules that one of our files imports, anywhere in it or within one of its nodes."""
    found, package = set(), FILES[module].relative_to(ROOT).parent.parts
    for node in ast.walk(within or ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            source = ".".join(filter(None, [*parents, node.module]))
            found |= {name if (name := f"{source}.{alias.name}") in FILES else source for alias in node.names}
    return found


IMPORTS = {(module, other) for module in FILES for other in imports(module)}
OURS = {(module, other) for module, other in IMPORTS if other in FILES}


def test_the_rules_see_every_form_of_import():
    assert {("train", "ppo"), ("train", "gtr_turbo.runs"), ("envs", "envs.common.task")} <= OURS


def test_envs_import_nothing_else_of_ours_and_no_torch():
    of_envs = {(module, other) for module, other in IMPORTS if top(module) == "envs"}
    assert not {(module, other) for module, other in of_envs & OURS if top(other) != "envs"}
    schemas = (
        "envs.data.tools",
        "transformers.utils",
    )  # a tool's schema must be the one that TRL makes; it needs no torch
    assert {(module, other) for module, other in of_envs if top(other) in TORCH} <= {schemas}


def test_the_package_never_imports_a_script():
    assert not {(a, b) for a, b in OURS if top(a) == "gtr_turbo" and top(b) not in ("gtr_turbo", "envs")}


def test_the_package_has_no_circle():
    package = [module for module in FILES if top(module) == "gtr_turbo"]
    graph = {module: {b for a, b in OURS if a == module and b in package} for module in package}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(package)


def test_only_train_imports_the_stages():
    """But for ppo.py, which takes the teacher's loss term from guidance.py."""
    assert {(a, b) for a, b in OURS if a in SCRIPTS - {"train"} and b in SCRIPTS} <= {("ppo", "guidance")}


def test_no_import_of_ours_hides_inside_a_function():
    hidden = {
        (module, node.name, other)
        for module, path in FILES.items()
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for other in imports(module, node)
        if other in FILES
    }
    assert not hidden
