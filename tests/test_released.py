"""What a release offered keeps working. tests/released/ lists the names and flags of the first one."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest
from helpers import ROOT

RELEASED = ROOT / "tests" / "released"
FLAGS = {stage: flags for stage, *flags in map(str.split, (RELEASED / "flags.txt").read_text().splitlines())}


def test_every_released_name_takes_the_arguments_that_it_took():
    """A line is module:name(arguments), where = marks an argument with a default."""
    for line in (RELEASED / "names.txt").read_text().splitlines():
        module, name, arguments = re.fullmatch(r"(.+):([\w.]+)(?:\((.*)\))?", line).groups()
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        if arguments is None:
            continue
        then, signature = re.findall(r"(\w+)(=?)", arguments), inspect.signature(found)
        now = [p.name for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        assert now[: len(then)] == [argument for argument, _ in then], line
        signature.bind(**{argument: None for argument, default in then if not default})


@pytest.mark.parametrize("stage", FLAGS)
def test_help_explains_every_released_flag_without_importing_torch(stage):
    command = [sys.executable, "-X", "importtime", ROOT / f"{stage}.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr
    entries = re.split(r"\n  (?=-)", done.stdout)[1:]  # the flags, and then their help after a gap
    explained = [entry for entry in entries if re.search(r"\s{2,}[^\s(]", entry.split("\n\n")[0])]
    assert set(FLAGS[stage]) <= set(re.findall(r"(?:^|, )(--[a-z-]+)", "\n".join(explained), re.MULTILINE))
