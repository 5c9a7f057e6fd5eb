"""The worked changes of docs/hacking.md, applied to a copy of the source, do what the page says."""

import re
import shutil

from helpers import LEVER, ROOT, process

CHECK = """
import sys, pytest
import envs, ppo, train
from gtr_turbo import cli, records, settings
from gtr_turbo.records import Episode, Row, Turn

def run(flags, out):
    common = ["--task", sys.argv[1], "--model", sys.argv[2], "--sft-steps", "0", "--out", out]
    return train.main(cli.flags("train", None, common + flags.split()))

# It gets what it states, from one place, and is held to the rules of an algorithm with groups.
for task in ("points24", "numberline"):
    cfg = settings.resolve("train", {"task": task, "algo": "gigpo", "model": "nano"})
    assert (cfg.gamma, cfg.group_size, cfg.has_critic) == (0.95, 8, False)
with pytest.raises(envs.UserError, match="at least 2"):
    settings.resolve("train", {"task": "points24", "algo": "gigpo", "group_size": 1})

# By hand. Returns of 1 and 0 give +-0.7071. From a, the returns are 0.5 and 0; from b, 1; from c, 0.
def episode(index, group, *turns):
    return Episode(index, group, 0, rows=[Row([], [], [Turn(0, 1, observation=o, reward=r) for o, r in turns])])
episodes = [episode(0, 0, ("a", 0), ("b", 1)), episode(1, 0, ("a", 0), ("c", 0)), episode(2, 1, ("b", 9))]
ppo.ADVANTAGES["gigpo"](episodes, settings.resolve("train", {"task": "points24", "algo": "gigpo", "gamma": 0.5}))
found = [turn.advantage for one in episodes for turn in one.turns]
assert found == pytest.approx([1.4142, 0.7071, -1.4142, -0.7071, 0], abs=1e-4), found

# In a run, turns are alike just where text and pictures are, and a minibatch holds whole groups.
seen, minibatches = [], ppo.minibatches
def watched(episodes, *more):
    seen.extend(records.rows_of(episodes))
    for rows in minibatches(episodes, *more):
        inside = {id(row) for row in rows}
        assert all(len({id(e.rows[0]) in inside for e in group}) == 1 for group in records.groups_of(episodes))
        yield rows
ppo.minibatches = watched
line = run("--algo gigpo --group-size 4 --episodes 24 --iterations 1", "gigpo")
assert line["grad_norm"] > 0 and "reference_kl" in line
shown = [(row.turns[0].prompt, *row.pictures) for row in seen]
digests = [row.turns[0].observation for row in seen]
assert len(seen) > len(set(digests)) == len(set(shown)) == len(set(zip(shown, digests)))
assert len(set(digests)) > len({row.turns[0].prompt for row in seen})
ppo.minibatches = minibatches

assert run("--guidance wins", "wins")["target_loss"] > 0
assert run("--estimator k2 --placement advantage", "k2")["teacher_kl"] > 0
"""


def test_the_worked_changes(base, tmp_path):
    for path in [*ROOT.glob("*.py"), ROOT / "envs", ROOT / "gtr_turbo"]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)

    def insert(file, before, code):
        source = (tmp_path / file).read_text()
        assert source.count(before) == 1, before
        (tmp_path / file).write_text(source.replace(before, code + before))

    page = (ROOT / "docs/hacking.md").read_text()
    changes = re.findall(r"In `(\S+)`, before `(.+)`:\n\n```python\n((?s:.*?))```", page)
    assert [file for file, _, _ in changes] == ["gtr_turbo/config.py", "ppo.py", "guidance.py", "guidance.py"]
    for change in changes:
        insert(*change)
    insert("gtr_turbo/config.py", '"corrector", "none")', '"wins", ')
    insert("gtr_turbo/config.py", '"token-clip"', '"k2", ')

    done = process("-c", CHECK, LEVER, base, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
