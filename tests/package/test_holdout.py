"""No problem both trains and evaluates, whatever way it comes in."""

import dataclasses
import json
import random
import shutil

import datasets
import pytest
from helpers import ROOT, argv, stage
from PIL import Image

import sft
from envs import UserError
from envs.common import validation
from gtr_turbo import cli, config, experiments, migrate, problems, runs, settings
from gtr_turbo.chat import Chat

SMALL = {"context": 256, "max_new_tokens": 2, "sampler": "transformers"}
OWN_TASK = """
from envs import Observation, Task
class Mine(Task):
    max_turns, luck = 1, True
    def __init__(self, train=False, own_split=False):
        self.numbers = range(40) if train or not own_split else range(35, 45)
        self.problems = len(self.numbers)
    def reset(self, *, seed=None, options=None):
        return Observation(f"Q{self.numbers[options['problem']]}"), {}
    def step(self, action): return Observation(""), 0.0, True, False, {"success": False}
    def demonstrate(self): return '{"action": "a"}'
"""


def written(path, numbers, **more):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"question": f"Q{n}", "answer": "1"} | more) + "\n" for n in numbers))
    return str(path)


def resolved(name, **flags):
    return settings.resolve(name, cli.flags(name, None, argv(**flags)))


def shown(env, episodes):
    """The numbers of the questions that some episodes open with."""
    return {int(validation.start(env, e.seed, e.options).text.rpartition("Q")[2]) for e in episodes}


def sides(**flags):
    """What a run's first iteration and its evaluation are dealt, when both are larger than the data."""
    cfg = resolved("train", **{"task": "dataset", "episodes": 400, "algo": "ppo"} | flags)
    trains, evaluates = cfg.make_env(train=True), cfg.make_env(train=False)
    training, evaluation = problems.for_training(trains, cfg, 1), problems.for_evaluation(evaluates, cfg)
    return shown(trains, training), shown(evaluates, evaluation)


def by_hand(name="rollout", **flags):
    out = {"out": "unused", "model": "nano", "algo": "ppo"} if name == "rollout" else {}
    cfg = resolved(name, **{"task": "dataset", "episodes": 400} | out | flags)
    return shown(env := cfg.make_env(cfg.train), problems.for_script(env, cfg))


@pytest.mark.quick
def test_a_tenth_of_one_file_is_held_out_whatever_the_seed_the_order_and_the_copies(tmp_path, capsys):
    training, evaluation = sides(data=(data := written(tmp_path / "a.jsonl", range(100))))
    assert len(evaluation) == 10 and training == set(range(100)) - evaluation
    other = written(tmp_path / "b.jsonl", random.Random(0).sample([*range(100)] * 2, 200), answer="2")
    assert sides(data=other, seed=5) == sides(data=data, eval_data=other) == (training, evaluation)
    assert by_hand(data=data, train=True) == by_hand("play", data=data, train=True) == training
    assert "90 problems train, and 10 evaluate" in capsys.readouterr().err
    assert by_hand(data=data) == by_hand("play", data=data) == set(range(100))  # nothing has trained on it
    assert sides(data=data, hold_out=False) == (set(range(100)), set(range(100)))


def test_evaluations_own_problems_are_left_out_of_training(tmp_path):
    first, second = written(tmp_path / "f/train.jsonl", range(20)), written(tmp_path / "f/val.jsonl", range(15, 25))
    parts = {"train": datasets.Dataset.from_dict({"question": [f"Q{n}" for n in range(20)], "answer": ["1"] * 20})}
    parts["test"] = datasets.Dataset.from_dict(
        {"question": [f" q{n}".upper() for n in range(15, 25)], "answer": [1] * 10}
    )
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    folder, wanted = tmp_path / "f", (set(range(15)), set(range(15, 25)))
    assert sides(data=first, eval_data=second) == sides(data=tmp_path / "saved") == wanted
    assert sides(data=folder) == sides(data=folder, eval_data=folder) == wanted
    training, evaluation = sides(data=folder, eval_split="train")
    assert len(evaluation) == 2 and training == set(range(20)) - evaluation


@pytest.mark.parametrize("names", [["train"], ["train", "validation"]])
def test_the_hub_with_and_without_a_split_for_evaluation(monkeypatch, names):
    questions = {"train": range(20), "validation": range(18, 22)}
    parts = {
        name: datasets.Dataset.from_list([{"question": f"Q{n}", "answer": 1} for n in questions[name]])
        for name in names
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda source, name: datasets.DatasetDict(parts))
    training, evaluation = sides(data=f"someone/sums:{len(names)}")
    assert training == set(range(20)) - evaluation and len(evaluation) == 2 * len(names)


def test_search_and_vstar_follow_the_rule_and_a_picture_is_part_of_its_problem(tmp_path):
    questions = written(tmp_path / "a.jsonl", range(20), context=[["Title", ["Text."]]])
    training, evaluation = sides(task="search", data=questions)
    assert len(evaluation) == 2 and training == set(range(20)) - evaluation

    rows = []
    for n in range(20):  # ten pictures, each under two names and with its choices in two orders
        Image.new("RGB", (8, 8), (n % 10, 0, 0)).save(tmp_path / f"{n}.png")
        rows.append({"picture": f"{n}.png", "question": "?", "options": list("xy" if n < 10 else "yx"), "answer": "x"})
    (tmp_path / "b.json").write_text(json.dumps(rows))
    training, (first, second) = problems.divide(resolved("train", task="vstar", data=tmp_path / "b.json"))
    assert second == first + 10 and set(training) == set(range(20)) - {first, second}


@pytest.mark.parametrize("task", ["alfworld-text", "webshop"])
def test_a_benchmark_with_the_same_split_for_both(tmp_path, task):
    for n in range(25):
        (game := tmp_path / f"train/pick_and_place_simple-{n}/trial").mkdir(parents=True)
        (game / "game.tw-pddl").write_text('{"solvable": true}')
    (tmp_path / "items_shuffle.json").write_text(json.dumps([{"asin": f"B{n}", "name": "Mug"} for n in range(25)]))
    (tmp_path / "items_ins.json").write_text(json.dumps({f"B{n}": {"instruction": "A mug"} for n in range(25)}))
    split = "all" if task == "webshop" else "train"
    training, evaluation = problems.divide(resolved("train", task=task, data=tmp_path, split=split, eval_split=split))
    assert len(evaluation) == 3 and sorted(training + evaluation) == list(range(25))


def test_your_own_task_and_its_expert(tmp_path, text_model):
    (tmp_path / "mine.py").write_text(OWN_TASK)
    task = f"{tmp_path}/mine.py:Mine"
    training, evaluation = sides(task=task)
    assert len(evaluation) == 4 and training == set(range(40)) - evaluation
    assert sides(task=task, task_option={"own_split": "true"}) == (set(range(35)), set(range(35, 45)))

    cfg = resolved("sft", task=task, model=text_model, out="unused")
    played = sft.expert_episodes(cfg.make_pool(train=True), chat := Chat(text_model, cfg), cfg)
    prompts = [chat.decode(rows[0].prompt(rows[0].turns[0]).ids) for _, rows in played]
    assert {int("".join(filter(str.isdigit, prompt))) for prompt in prompts} == training


def test_demonstrations_of_evaluations_problems_are_left_out(tmp_path, text_model):
    training, _ = sides(data=(data := written(tmp_path / "a.jsonl", range(20))))
    (demos := tmp_path / "demos.csv").write_text("prompt,reply\n" + "".join(f"Q{n},1\n" for n in range(20)))
    flags = {"task": "dataset", "data": data, "model": text_model, "demos": demos, "sft_steps": 1, "sft_batch": 1}
    flags["context"] = 1024
    cfg = resolved("sft", **flags, out="unused")
    rows = sft.user_demos(cfg.make_env(train=True), chat := Chat(text_model, cfg), cfg)
    texts = [chat.decode(next(rows).ids[:-2]) for _ in range(40)]
    assert {int("".join(filter(str.isdigit, text))) for text in texts} == training
    stage("sft", **flags, out=tmp_path / "base")
    assert by_hand(data=data, model=tmp_path / "base") == set(range(20)) - training


def test_one_problem_cannot_do_both(tmp_path):
    with pytest.raises(UserError, match=r"no problem is left for evaluation.*--no-hold-out"):
        stage("train", task="dataset", data=written(tmp_path / "a.jsonl", [1, 1]), out=tmp_path / "run")


@pytest.fixture(scope="module")
def run(text_model, tmp_path_factory):
    """A run of one iteration on one file: its flags, and the questions that it holds out."""
    folder = tmp_path_factory.mktemp("held")
    flags = SMALL | {"task": "dataset", "data": written(folder / "a.jsonl", range(30)), "model": text_model}
    flags |= {"task_option": {"system": "Hi."}, "episodes": 2, "group_size": 2, "lora_rank": 1, "out": folder / "run"}
    stage("train", **flags, iterations=1)
    return flags, sides(data=flags["data"])[1]


def test_a_runs_model_plays_the_runs_task_and_nothing_that_it_has_trained_on(run, tmp_path):
    flags, held = run
    folder = flags["out"]
    assert {int(problem) for problem in json.loads((folder / "evaluation.json").read_text())["success"]} == held
    for name in ("agent", "base", "checkpoints/0001"):
        assert by_hand(model=folder / name) == by_hand("play", model=folder / name) == held
    for name in ("agent", "checkpoints/0001"):
        assert by_hand(model=shutil.copytree(folder / name, tmp_path / "copies" / name), data=flags["data"]) == held
    cfg = resolved("rollout", task="dataset", model=folder / "agent", out="unused")
    assert (cfg.task_option, cfg.max_new_tokens) == ({"system": "Hi."}, 2)

    wider = written(tmp_path / "b.jsonl", range(40))
    assert by_hand(model=folder / "agent", data=wider) == held | set(range(30, 40))
    assert by_hand(model=folder / "agent", data=wider, hold_out=False) == set(range(40))
    stage("merge", base=folder / "base", checkpoints=[folder / "agent"], out=tmp_path / "merged")
    assert by_hand(model=tmp_path / "merged", data=flags["data"]) == held


def test_evaluation_leaves_out_what_an_outside_teacher_has_trained_on(run, tmp_path):
    flags, held = run
    data = {"data": written(tmp_path / "b.jsonl", range(50, 60)), "eval_data": flags["data"]}
    assert sides(**data)[1] == set(range(30))
    assert sides(**data, teacher=flags["out"] / "agent")[1] == held


def test_a_game_is_played_with_the_runs_options_unless_a_flag_changes_them(tmp_path):
    about = {"format": 2, "settings": vars(config.Config(task="points24", task_option={"ranks": "5", "size": "56"}))}
    (tmp_path / "config.json").write_text(json.dumps(about))
    flags = {"model": tmp_path / "agent", "out": "unused"}
    changed = resolved("rollout", **flags, task="points24", task_option={"size": "28"})
    assert changed.task_option == {"ranks": "5", "size": "28"}
    assert resolved("rollout", **flags, task="numberline").task_option == {}
    about["settings"]["task_option"] = {"reward": f"{tmp_path}/theirs.py:score"}
    (tmp_path / "config.json").write_text(json.dumps(about))
    with pytest.raises(UserError, match="runs code that came with it"):
        resolved("rollout", **flags, task="points24")


def test_a_run_from_another_never_evaluates_on_what_that_one_trained_on(run, tmp_path):
    flags, held = run
    assert sides(from_=flags["out"]) == (set(range(30)) - held, held)
    wider = written(tmp_path / "b.jsonl", range(5, 40))
    wanted = (held | set(range(30, 40))) - set(range(5))
    assert sides(from_=flags["out"], eval_data=wider)[1] == wanted

    second = SMALL | {"task": "dataset", "iterations": 0, "out": tmp_path / "second"}
    stage("train", **second, from_=flags["out"], eval_data=wider)
    assert sides(from_=second["out"])[1] == sides(**second, from_=flags["out"])[1] == wanted  # a third, and going on


def test_the_stages_by_hand_pass_on_what_was_trained_on_and_the_report_keeps_parts_apart(run, tmp_path):
    flags, held = run
    task, model = SMALL | {"task": "dataset", "data": flags["data"]}, flags["model"]
    stage("rollout", **task, model=model, train=True, episodes=2, group_size=2, out=tmp_path / "played")
    stage("ppo", rollouts=tmp_path / "played", model=model, out=tmp_path / "agent")
    assert stage("rollout", **task, model=tmp_path / "agent", out=tmp_path / "part")["episodes"] == len(held) == 3
    assert stage("rollout", **task, model=model, out=tmp_path / "whole")["episodes"] == 30
    assert len({experiments.read(tmp_path / name).settings["held-out problems"] for name in ("part", "whole")}) == 2


def test_a_run_goes_on_with_a_larger_context_but_with_other_data_only_if_told(run, tmp_path):
    flags = run[0] | {"out": shutil.copytree(run[0]["out"], tmp_path / "run"), "iterations": 1}
    with pytest.raises(UserError, match="has --context 256, not 128"):
        stage("train", **flags | {"context": 128})
    stage("train", **flags | {"context": 300})
    with open(flags["data"], "r+") as file:
        before = file.read()
        file.write("\n")
    try:
        with pytest.raises(UserError, match=r"has other contents.*--changed-data"):
            stage("train", **flags | {"context": 300})
        stage("train", **flags | {"context": 300}, changed_data=True)
    finally:
        with open(flags["data"], "w") as file:
            file.write(before)


def begun(**flags):
    """Claim a run's folder, and leave it as a run that has started."""
    cfg = resolved("train", task="dataset", **flags)
    with runs.claim(cfg, flags) as run:
        (run.folder / "metrics.jsonl").touch()


@pytest.fixture
def rewarded(tmp_path, monkeypatch):
    """The flags of a run that was begun with relative paths."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in {"a": range(5), "e": range(5, 9), "copy": range(5, 9), "other": range(9, 12)}.items():
        written(tmp_path / f"{name}.jsonl", numbers)
    (tmp_path / "mine.py").write_text("def score(reply, row): return 1")
    flags = {"data": "a.jsonl", "eval_data": "e.jsonl", "task_option": {"reward": "mine.py:score"}, "out": "run"}
    begun(**flags)
    return flags


def test_a_run_takes_another_evaluation_or_reward_only_if_told(rewarded, tmp_path):
    begun(**rewarded | {"eval_data": "copy.jsonl"})
    with pytest.raises(UserError, match=r"--eval-data has other contents.*--changed-data"):
        begun(**rewarded | {"eval_data": "other.jsonl"})
    (tmp_path / "mine.py").write_text("def score(reply, row): return 0")
    with pytest.raises(UserError, match="--task-option reward has other contents"):
        begun(**rewarded)
    begun(**rewarded, changed_data=True)


def test_an_answer_that_changes_in_a_subfolder_is_noticed(tmp_path):
    (tmp_path / "set").mkdir()
    written(tmp_path / "set/train/metadata.jsonl", range(5))
    before = runs.inputs(cfg := config.Config(data=str(tmp_path / "set")))
    written(tmp_path / "set/train/metadata.jsonl", range(5), answer="2")  # of the same size
    assert runs.inputs(cfg) != before


def test_a_runs_files_are_found_from_another_directory(rewarded, tmp_path, monkeypatch):
    (tmp_path / "run/base").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    assert by_hand(model="agent") == sides(from_=".")[1] == set(range(5, 9))


def test_prompts_that_are_mostly_past_the_context_are_refused_before_the_warm_start(tmp_path, text_model):
    data = written(tmp_path / "a.jsonl", [f"{n}{'?' * 300 * (n % 4 > 0)}" for n in range(40)])
    with pytest.raises(UserError, match=r"cannot be played.*more than --context 256"):
        stage("train", **SMALL, task="dataset", data=data, model=text_model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def released(name, tmp_path, monkeypatch):
    """A run of the release before the rule, in the working directory."""
    stored = json.loads((ROOT / "tests/released/f66de9d/problems.json").read_text())[name]
    monkeypatch.chdir(tmp_path)
    written(tmp_path / name / "train.jsonl", range(20))
    written(tmp_path / name / "val.jsonl", range(20, 25))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text(json.dumps(stored["config"]))
    (tmp_path / "run/metrics.jsonl").touch()
    return stored


def test_what_starts_from_a_run_of_the_release_before_the_rule_follows_the_rule(tmp_path, monkeypatch):
    stored = released("file", tmp_path, monkeypatch)
    settled = resolved("train", **stored["flags"], task_option={"answer": "answer"})
    runs.check_settings(
        tmp_path / "run", migrate.description(tmp_path / "run"), settled
    )  # it may answer what the reader now asks
    (tmp_path / "run/base").mkdir()
    assert by_hand(model="run/agent", data=written(tmp_path / "new.jsonl", range(15, 30))) == set(range(20, 30))
    assert [len(side) for side in sides(from_="run")] == [18, 2]  # its warm start took no steps
    with pytest.raises(UserError, match="no problem is left"):
        by_hand(model="run/agent")


@pytest.mark.parametrize("name", ["file", "folder"])
def test_a_run_of_the_release_before_the_rule_goes_on_with_its_problems(tmp_path, monkeypatch, name):
    stored = released(name, tmp_path, monkeypatch)
    cfg = resolved("train", **stored["flags"])
    trains, evaluates = cfg.make_env(train=True), cfg.make_env(train=False)
    assert [sorted(shown(trains, problems.for_training(trains, cfg, i))) for i in (1, 2, 3)] == stored["training"]
    evaluation = problems.for_evaluation(evaluates, dataclasses.replace(cfg, **cfg.evaluation()))
    assert sorted(shown(evaluates, evaluation)) == stored["evaluation"]
