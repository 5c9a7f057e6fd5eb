"""Success is counted over all that was dealt, and --env-timeout covers one step."""

import re
import signal
import time

import pytest
from helpers import ROOT, stage

import guidance
from envs import Observation, Task, make
from envs.common import validation
from envs.common.pool import Fault, Pool
from gtr_turbo import corrector, metrics, nano
from gtr_turbo.chat import Chat
from gtr_turbo.config import Config
from gtr_turbo.records import Episode, Row, Turn

HERE = f"{ROOT}/tests/package/test_success.py"
ACT = '{"action": "a"}'


class Flaky(Task):
    """Of ten problems, five are won, one is lost, and four raise: two of those after a step that looked like a win."""

    problems, max_turns = 10, 2

    def reset(self, *, seed=None, options=None):
        self.number, self.turn = options["problem"], 0
        return Observation("?"), {"kind": "odd" if self.number % 2 else "even"}

    def step(self, action):
        self.turn += 1
        if self.number >= 6 and self.turn == 1 + self.number % 2:
            raise ValueError("\x1b[2Jbroken")
        won = self.number != 5
        return Observation("?"), float(won), self.number < 6, False, {"success": won, "scores": {"accuracy": won}}


def test_a_lost_episode_counts_as_a_failure_in_every_figure(text_model, tmp_path, capsys):
    flags = {"task": f"{HERE}:Flaky", "model": text_model, "sampler": "transformers", "max_new_tokens": 1}
    found = stage("rollout", **flags, group_size=2, context=512, out=tmp_path / "out")
    assert [found[name] for name in ("episodes", "success", "return", "pass@2")] == [20, 0.5, 0.5, 0.5]
    assert (found["scores"], found["by_kind"]) == ({"accuracy": 0.5}, {"even": 0.6, "odd": 0.4})
    assert found["interval"] == pytest.approx([0.2366, 0.7634], abs=1e-4)  # Wilson's, for 5 of 10
    said = capsys.readouterr().err
    assert "success 50.0% (95% interval 23.7% to 76.3%) over 10 problems" in said
    assert "\\x1b[2Jbroken" in said and "\x1b" not in said


class Wordy(Flaky):
    def step(self, action):
        return Observation("word " * 600), 0.0, False, False, {"success": True}


def test_an_episode_that_outgrows_the_context_is_no_success(text_model, tmp_path):
    flags = {"task": f"{HERE}:Wordy", "model": text_model, "sampler": "transformers", "max_new_tokens": 1}
    found = stage("rollout", **flags, episodes=2, context=512, out=tmp_path / "out")
    assert (found["ends"], found["success"]) == ({"overflow": 2}, 0)


class Slow(Task):
    def __init__(self, how="steadily"):
        self.how = how

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return Observation("?"), {}

    def demonstrate(self):
        return ACT

    def step(self, action):
        self.turn += 1
        signal.alarm(0)  # as math_verify does after each call
        if self.how == "waiting":
            import math_verify

            math_verify.parse("$1$")
            time.sleep(30)
        if self.how == "computing":
            re.fullmatch("(a+)+b", "a" * 29)  # no other thread runs meanwhile
        time.sleep(0.1)
        return Observation("?"), 0.0, self.turn == 8, False, {"success": True}


@pytest.mark.parametrize("how", ["waiting", "computing"])
def test_a_stall_ends_on_time_though_the_alarm_was_cancelled(how):
    pytest.importorskip("math_verify").parse("$1$")  # its first call is slow
    pool, started = Pool(f"{HERE}:Slow", {"how": how}, 0.3), time.monotonic()
    _, stalled = pool.run([(0, validation.start, (0, {})), (0, validation.play, (ACT,))])
    assert "TimeoutError" in stalled.message and time.monotonic() - started < 5


def test_the_timeout_covers_a_step_of_the_expert_and_of_the_solver():
    calls = [(0, validation.expert_episode, (0, {})), (0, corrector.by_solver, (0, {}, [ACT] * 8))]
    (turns, lost), corrections = Pool(f"{HERE}:Slow", {}, 0.6).run(calls)
    assert (len(turns), lost, corrections) == (8, False, [None] * 8)


@pytest.mark.slow
def test_a_worker_that_no_signal_reaches_ends_itself(tmp_path):
    code = """import signal, time, envs
class Deaf(envs.Task):
    def reset(self, *, seed, options):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(600)
    def step(self, action): ..."""
    (tmp_path / "deaf.py").write_text(code)
    pool = Pool(f"{tmp_path}/deaf.py:Deaf", {}, 0.2, workers=1)
    assert pool.run([(0, validation.start, (0, {}))]) == [Fault("its worker process died or hung")]


def test_sft_guidance_takes_the_teachers_forced_answer_at_the_first_try(tmp_path):
    nano.create(tmp_path, [], 0, 0.02)
    cfg, asked = Config(scope="reply"), []
    chat = Chat(tmp_path, cfg)

    class Teacher:
        def generate(self, prompts, seeds, sampling):
            asked.extend(prompts)
            return [(chat.encode_reply("B</answer>"), [])] * len(prompts)

    episode = Episode(0, 0, 0, rows=[Row([5, 6], [], [Turn(1, 2)])])
    (target,) = guidance.sft_guidance(Teacher(), chat, make("vstar"), [episode], cfg, 1)
    assert len(asked) == 1 and chat.decode(target.ids[1:]) == "B</answer>"

    env = make("vstar")
    validation.start(env, 0, {})
    assert env.parse("B</answer>")[0] is None  # in play, only a forced turn may do that


@pytest.mark.parametrize(
    ("flat", "thought", "expected"), [(1.0, 1, ["taught nothing"]), (0.9, 0, ["thought was empty"]), (0.9, 1, [])]
)
def test_an_iteration_that_teaches_nothing_says_so(flat, thought, expected):
    episode = Episode(0, 0, 0, end="done", rows=[Row([5, 6], [], [Turn(0, 2, (0, thought), action="a")])])
    line = metrics.summarise([episode]) | {"iteration": 1, "logprob_gap": 0, "skipped_steps": 0, "flat_groups": flat}
    found = list(metrics.warnings([{}, line], Config(), 1))
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected))
