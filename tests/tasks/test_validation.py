"""Whatever a task hands us is used rightly, loses its episode, or is named."""

import enum
import itertools
import json
import math
import random
from collections import Counter

import numpy as np
import pytest
from helpers import LEVER, ROOT, metrics, page_of, play, settings, stage
from PIL import Image
from toy import Lever

import envs
import report
import sft
from envs import Observation, UserError
from envs.common import validation
from envs.common.files import load_picture
from envs.common.pool import Pool
from gtr_turbo import config, load
from gtr_turbo.metrics import summarise
from gtr_turbo.records import Episode, Row, Turn
from gtr_turbo.settings import resolve
from ppo import grpo_advantages

PULL = '{"action": "a"}'


@pytest.fixture
def task(tmp_path):
    """Write a subclass of Lever with these lines as its body."""

    def write(*lines):
        head = "import enum, math, sys, time\nimport numpy as np\nfrom toy import *\nclass Mine(Lever):\n"
        path = tmp_path / f"mine{len(list(tmp_path.glob('*.py')))}.py"  # a file is run once a process
        path.write_text(head + "".join(f"    {line}\n" for line in lines))
        return f"{path}:Mine"

    return write


def stepped(name, workers=0, timeout=30):
    return Pool(name, {}, timeout, workers).run([(0, validation.start, (0, {})), (0, validation.play, (PULL,))])[1]


def test_a_task_may_reuse_its_info_and_its_picture(task, base):
    name = task(
        "info, canvas = {}, Image.new('RGB', (28, 28))",
        "def observe(self):",
        "    self.canvas.paste((self.rng.randrange(256), 0, 0), (0, 0, 28, 28))",
        "    return Observation('Pull.', [self.canvas])",
        "def step(self, action):",
        "    self.info['success'] = action == 'a'",
        "    return self.observe(), float(action == 'a'), True, False, self.info",
    )
    episodes = play(load.frozen(base, cfg := settings(base, task=name)), cfg)
    assert 0 < summarise(episodes)["success"] == summarise(episodes)["return"] < 1
    assert len({episode.rows[0].pictures[0] for episode in episodes}) > 6


def returning(info="{'success': 1}", seen="Observation('')", reward="1"):
    return f"def step(self, action): return {seen}, {reward}, True, False, {info}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (returning("{'success': 1, 'scores': {'f1': 'high'}}"), "Mine.step: 'f1' in"),
        (returning("{'success': 1, 'scores': {(1, 2): 1}}"), r"Mine.step: a key .* not \(1, 2\)"),
        (returning("{'success': 50}"), 'Mine.step: "success" must be .* not 50'),
        (returning(seen="Observation('', preface=None)"), "Mine.step: an Observation's preface"),
        (returning(seen="Observation('', prefill=None)"), "Mine.step: an Observation's prefill"),
        (returning(seen="Observation('', [Image.new('RGB', (0, 0))])"), "Mine.step: a picture must have pixels"),
        ("def judge(self, reply): return {None: True}", "Mine.judge: a key"),
        ("def parse(self, reply): return 'a', (0, None)", "Mine.parse: the thought's span"),
        ("def __init__(self): sys.exit()", "Mine.__init__ exits"),
        ("max_turns = 0", "Mine.max_turns: .* at least 1"),
        ("recipe = {'eval_every': 0}", "Mine.recipe has eval_every 0, which is out of range"),
        ("recipe = {'lr': '1e-4'}", "Mine.recipe has lr '1e-4', which must be of the type float"),
    ],
)
def test_a_broken_member_is_named(task, line, message):
    with pytest.raises(UserError, match=message):
        stepped(resolve("train", {"task": task(line)}).task)


def test_numpy_enums_and_a_tasks_own_classes_cross_to_a_worker(task, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    info = "{'success': np.True_, 'kind': self.Kind.RED, 'me': self, 'at': np.arange(2), (0, 1): math.inf}"
    step = returning(info, "self.Seen('x')", "np.True_")
    played = stepped(task("Kind = enum.Enum('Kind', 'RED')", "class Seen(Observation): pass", step), workers=1)
    assert "Mine object" in played.info.pop("me") and played.observation == Observation("x") and played.reward == 1
    assert played.info == {"success": True, "kind": "RED", "at": [0, 1], "(0, 1)": None}


@pytest.mark.parametrize("caught", ["Exception", "BaseException"])
def test_a_task_cannot_swallow_the_timeout(task, caught):
    lines = ["def step(self, action):", "    try: time.sleep(60)", f"    except {caught}: return super().step(action)"]
    assert "TimeoutError" in stepped(task(*lines), timeout=0.3).message


def test_an_exit_or_a_bug_loses_the_episode_and_its_frames_are_shown_once(task, base, capsys):
    assert "SystemExit" in stepped(task("def step(self, action): sys.exit()")).message
    lines = [
        "def rare(self): return 1 / self.rng.randrange(5)",
        "def step(self, a): return self.rare() and super().step(a)",
    ]
    policy = load.frozen(base, cfg := settings(base, task=task(*lines)))
    play(policy, cfg), play(policy, cfg)
    said = capsys.readouterr().err
    assert said.count("ZeroDivisionError") == 2 and said.count(", in rare") == 1 and "pool.py" not in said


@pytest.mark.parametrize("bad", ["Observation('x' * 3000)", "Observation('', [Image.new('RGB', (500, 2))])"])
def test_a_problem_that_the_model_cannot_read_is_lost_and_only_most_of_them_stop_the_run(task, base, tmp_path, bad):
    name = task(
        "def __init__(self, share=0.0): self.share, self.words = share, 'x'",
        "def reset(self, *, seed=None, options=None):",
        "    fine = super().reset(seed=seed)",
        f"    return ({bad}, {{}}) if seed == 0 or self.rng.random() < self.share else fine",
    )
    flags = {"task": name, "model": base, "sft_steps": 2, "iterations": 1, "episodes": 24}
    assert 0 < stage("train", **flags, task_option={"share": 0.2}, out=tmp_path / "some")["ends"]["error"] < 12
    with pytest.raises(UserError, match=r"more than --context|cannot take a picture of 500 x 2"):
        stage("train", **flags, task_option={"share": 1.0}, out=tmp_path / "all")


@pytest.mark.parametrize("seeds", ["random.seed(seed); np.random.seed(seed % 2**32)", "pass"])
def test_episodes_that_draw_from_the_global_generators_do_not_disturb_each_other(task, seeds):
    name = task(
        f"def reset(self, *, seed=None, options=None): {seeds}; return Observation(''), {{}}",
        returning(seen="Observation(f'{random.random()} {np.random.rand()}')"),
    )
    pool, outside = Pool(name, {}, 30), (random.getstate(), np.random.get_state()[1].tolist())
    pool.run([(slot, validation.start, (seed, {})) for slot, seed in enumerate([7, 8, 7])])
    first, other, same = (
        step.observation.text.split() for step in pool.run([(i, validation.play, (PULL,)) for i in range(3)])
    )
    assert first == same and set(first).isdisjoint(other)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == outside


class Colour(enum.Enum):
    RED = 1


ODD = [
    None,
    math.nan,
    math.inf,
    1e300,
    -1,
    0,
    50,
    0.5,
    True,
    np.True_,
    np.float32(0.25),
    np.arange(2),
    "",
    "a",
    "\ud83d",
]
ODD += ["</script>", b"x", (0, 1), [], {}, {1: 2}, {"a": math.nan}, {"\ud83d": 1}, {3}, Colour.RED, object(), Lever]


class Odd(Lever):
    """A chosen member returns something odd, now and then."""

    PLACES = "text preface prefill pictures reward done success kind scores score key other action span check demo"
    chosen = {}

    def odd(self, place, usual):
        return self.chosen[place] if place in self.chosen and self.rng.random() < 0.3 else usual

    def observe(self):
        return Observation(*map(self.odd, ["text", "pictures", "preface", "prefill"], ["Pull.", [], "", ""]))

    def step(self, action):
        seen, reward, done, _, _ = super().step(action)
        key = self.odd("key", "k")
        scores = self.odd("scores", {key if key.__hash__ else "k": self.odd("score", 1)})
        info = {"success": self.odd("success", 1), "kind": self.odd("kind", "k"), "scores": scores}
        return seen, self.odd("reward", reward), self.odd("done", done), False, info | {"x": self.odd("other", 0)}

    def parse(self, reply):
        return self.odd("action", "a"), self.odd("span", (0, 2))

    def judge(self, reply):
        return {"fine": self.odd("check", True)}

    def demonstrate(self):
        return self.odd("demo", PULL)


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_a_run_on_odd_returns_ends_whole_or_names_the_member(base, tmp_path, monkeypatch):
    rng, endings = random.Random(0), Counter()
    monkeypatch.setattr(envs, "find", lambda name: Odd)
    for i in range(64):
        places = Odd.PLACES.split()
        monkeypatch.setattr(Odd, "chosen", {places[i % len(places)]: rng.choice(ODD), "other": rng.choice(ODD)})
        flags = {"sft_steps": 1, "sft_batch": 2, "iterations": 1, "episodes": 8, "minibatches": 1, "max_new_tokens": 4}
        try:
            stage("train", task=LEVER, model=base, **flags, algo="grpo", group_size=2, out=tmp_path / str(i))
        except UserError as error:
            assert "Odd." in str(error), Odd.chosen
            endings["named"] += 1
            continue
        assert len(list(map(strict, (tmp_path / f"{i}/metrics.jsonl").read_text().splitlines()))) == 2
        assert strict((tmp_path / f"{i}/samples/first.json").read_text())
        assert endings["whole"] > 2 or b"</script>" not in page_of(tmp_path / str(i)).encode()  # a page takes seconds
        assert "</script>" not in report.episodes_html(report.read(tmp_path / str(i)).samples["first"])
        endings["whole"] += 1
    assert min(endings["named"], endings["whole"]) > 10


def test_half_a_surrogate_pair_stays_text(task):
    echo = task("def step(self, action): return Observation(action), 0, True, False, {'success': 0}")
    played = Pool(echo, {}, 30).run([(0, validation.play, (r'{"action": "\ud83d"}',))])[0]
    assert played.action == played.observation.text == r"\ud83d"


# The method


def test_the_experts_losses_are_left_out_and_counted(task, base, tmp_path, capsys):
    expert = "def demonstrate(self): return json.dumps({'action': self.rng.choice('abb')})"
    name = task("luck, max_turns = False, 1", expert)
    cfg, counts = settings(base, task=name), Counter()
    chat = load.frozen(base, cfg).chat
    rows = itertools.islice(sft.demonstrations(cfg.make_pool(True), chat, cfg, counts), 30)
    assert all(chat.decode(row.ids).endswith(PULL) for row in rows) and counts["lost"] > counts["used"] == 30
    stage("sft", task=name, model=base, sft_steps=2, out=tmp_path / "out")
    assert "warning: the expert lost" in capsys.readouterr().err


def test_the_warm_start_goes_on_past_problems_without_a_demonstration(task, base, tmp_path):
    name = task(
        "problems = 400",
        "def reset(self, *, seed=None, options=None):",
        "    self.known = options['problem'] == 7",
        "    return super().reset(seed=seed)",
        "def demonstrate(self): return super().demonstrate() if self.known else None",
    )
    assert stage("sft", task=name, model=base, sft_steps=3, out=tmp_path / "out")["steps"] == 3


def test_the_warm_start_is_the_same_whatever_follows_it(tmp_path):
    for algo in ("ppo", "grpo"):
        stage("train", task=LEVER, model="nano", algo=algo, sft_steps=3, iterations=0, out=tmp_path / algo)
    ppo, grpo = ((tmp_path / algo / "base/model.safetensors").read_bytes() for algo in ("ppo", "grpo"))
    assert ppo == grpo and metrics(tmp_path / "grpo")


@pytest.mark.parametrize(("rewards", "wanted"), [([-1, -3, -2], [2, -1, -1]), ([1, 0.5, 7], [1, 0, -1])])
def test_an_episode_gains_nothing_from_being_cut(rewards, wanted):
    turns = [Turn(0, 1, reward=reward, cut=i == 2) for i, reward in enumerate(rewards)]
    grpo_advantages([Episode(0, 0, 0, 0, [Row([0], [], [turn])]) for turn in turns], config.Config())
    assert [turn.advantage for turn in turns] == pytest.approx(np.array(wanted) / np.std(wanted, ddof=1), abs=1e-4)


@pytest.mark.parametrize("name", ["Taxi-v4", "CliffWalking-v1"])
def test_optimal_play_in_gym_always_succeeds(name):
    env = envs.make("gym", id=name, size="28")
    env.observe, table = lambda: None, env.env.unwrapped.P
    value = dict.fromkeys(table, 0.0)

    def worth(state, action):
        return sum(p * (reward + (not done) * value[after]) for p, after, reward, done in table[state][action])

    for state in list(table) * 25:
        value[state] = max(worth(state, action) for action in table[state])
    for seed in range(10):
        env.reset(seed=seed)
        while not (step := env.step(str(max(table[0], key=lambda a: worth(env.env.unwrapped.s, a)))))[2]:
            assert not step[3]
        assert step[4]["success"]
    env.ends_at_goal = False  # as for an env that we do not know
    with pytest.raises(UserError, match="solved=X"):
        env.succeeded(True)


@pytest.mark.parametrize(
    ("name", "pixels", "wanted"),
    [
        ("a.pgm", np.full((2, 2), 128 * 257, "<u2"), 128),
        ("a.tiff", np.full((2, 2), 128 * 257, ">u2"), 128),
        ("a.tiff", np.full((2, 2), 0.5, "f4"), None),
        ("a.tiff", np.full((2, 2), 70_000, "i4"), None),
    ],
)
def test_deep_pictures_are_right_or_refused_by_name(tmp_path, name, pixels, wanted):
    Image.fromarray(pixels).save(tmp_path / name)
    if wanted:
        assert load_picture(tmp_path / name).getpixel((0, 0)) == (wanted,) * 3
    else:
        with pytest.raises(UserError, match=f"{name}: .* no clear white"):
            load_picture(tmp_path / name)
