"""Does the teacher help a pretrained model that thinks in prose? SmolLM2-135M-Instruct with LoRA, on bench/prose.py.

    python bench/teacher.py tuning teacher    measure what is not stored yet, in about 8 CPU-hours
    python bench/teacher.py                   only print the tables, from bench/results/

It goes on where it stopped: each result is stored as it comes, and runs/teacher/ holds the run in hand.

The plan. `tuning` has seed 0, and runs PPO alone by the paper's recipe at three rates. It chooses two: the best, and
the one where PPO collapses: its thoughts turn false, and it ends well below that best, but its replies still parse.
The second favours a teacher, so the first is the fair test. The betas are not tuned for success, but set so that the
teacher has a real share of the signal. `teacher` runs the arms of `PLAN`, on other seeds. A seed's arms share its warm
start and deals, and their last agents play the same 200 fresh deals, greedily. The measure is the difference from PPO
alone at the same rate, with Student's interval over seeds.
"""

import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from measure import ROOT, Result, Rows, Table, measure

from envs.common.files import load_lines
from gtr_turbo import arms, charts
from gtr_turbo.arms import Arm, Trial

Flags = dict[str, Any]
RUNS = Path("runs/teacher")
TASK = {"task": "bench/prose.py:Tricks", "context": 256, "token_budget": 1400, "max_new_tokens": 72}
TASK |= {"sampler": "transformers"}
WARM_START = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 16}
WARM_START |= {"sft_steps": 100, "sft_batch": 6, "sft_lr": 1.5e-3, "iterations": 0, "guidance": "none"}
CURVES = ["success", "checks/thought_true", "checks/winners_true", "distinct_thoughts", "entropy", "teacher_share"]
WARM = "warm start alone"


def papers(lr: float) -> Flags:
    """The paper's recipe, which config.py's defaults are, at this model's rate and a CPU's sizes.

    The first teacher is the agent itself, and cannot hold back the first update. So the rate warms up, in every arm.
    """
    sizes = {"episodes": 8, "minibatches": 2, "iterations": 10}
    return sizes | {"lr": lr, "value_lr": lr, "final_lr": lr, "warm_up": 0.3}


def guided(placement: str, beta: float, teacher: str = "merged") -> Flags:
    return {"guidance": "kl", "placement": placement, "beta": beta, "teacher": teacher}


ALONE = {"guidance": "none"}
METHODS = {
    "PPO alone": ALONE,
    "loss form": guided("loss", 30),  # on seed 0, its share of the gradient grows to 7%
    "the paper's form, in the reward": guided("reward", 100),  # K is 0.01 to 0.02 on seed 0, and a win is worth 10
    "the paper's form, in the advantage": guided("advantage", 100),  # added after the row above was seen to fail
    "loss form, static teacher": guided("loss", 30, "static"),
}
COLLAPSE, BEST = 1e-3, 6e-4  # the two rates
PLAN = {  # by seed and rate, the arms. Those that the README quotes get more seeds
    2: {BEST: ["PPO alone", "loss form"], COLLAPSE: list(METHODS)},
    3: {BEST: ["PPO alone", "loss form"], COLLAPSE: ["PPO alone", "loss form", "the paper's form, in the advantage"]},
}


def tested(model: Path, seed: int, deals: int) -> Result:
    """Greedy play on deals that depend only on the seed, with the last reply of three of them."""
    import rollout

    shutil.rmtree(out := model.with_name(f"{model.name}-tested"), ignore_errors=True)
    summary = rollout.main(
        TASK | {"model": str(model), "seed": seed, "episodes": deals, "temperature": 0.0, "out": str(out)}
    )
    episodes = list(load_lines(out / "episodes.jsonl").values())
    turns = [episode["rows"][-1]["turns"][0] for episode in episodes[:3]]
    found = {name: round(x, 4) for name, x in ({"success": summary["success"]} | summary["checks"]).items()}
    found["wins"] = "".join(str(int(episode["success"])) for episode in episodes)
    return found | {"replies": [[turn["prompt"].splitlines()[-1], turn["text"]] for turn in turns]}


def trained(seed: int, name: str, flags: Flags, deals: int) -> Result:
    """A warm start is made anew on each machine, and another CPU may round otherwise. So `base` tells which it was."""
    import train
    from gtr_turbo.weights import Checkpoint

    given, warm = TASK | {"seed": seed, "eval_episodes": 0, "save_minutes": 0.0}, RUNS / f"warm-{seed}"
    train.main(given | WARM_START | {"out": str(warm)})
    about, start = {"base": Checkpoint(warm / "base").fingerprint}, time.process_time()
    if not flags:
        return about | tested(warm / "base", seed, deals)

    out = RUNS / f"{'-'.join(name.replace(',', '').split())}-{seed}"
    train.main(given | flags | {"from_": str(warm), "out": str(out)})
    lines = arms.read(out).lines[1:]
    about |= {"flags": flags, "minutes": round((time.process_time() - start) / 60, 1)}
    about["curves"] = {name: [round(line[name], 4) for line in lines] for name in CURVES if name in lines[0]}
    if flags.get("teacher") == "merged":
        about["teacher"] = tested(out / "teacher", seed, deals)["success"]
    return about | tested(out / "agent", seed, deals)


def tuning(seed: int) -> Rows:
    rows = {WARM: {}} | {f"PPO alone, the paper's recipe at {lr:g}": papers(lr) | ALONE for lr in (6e-4, 1e-3, 1.5e-3)}
    rows["loss, beta 30"] = papers(COLLAPSE) | METHODS["loss form"]
    yield from ((name, partial(trained, seed, name, flags, 100)) for name, flags in rows.items())


def teacher(seed: int) -> Rows:
    rows: dict[str, Flags] = {WARM: {}}
    for lr, names in PLAN[seed].items():
        rows |= {f"{name}: at {lr:g}": papers(lr) | METHODS[name] for name in names}
    yield from ((name, partial(trained, seed, name, flags, 200)) for name, flags in rows.items())


def arm(row: str, by_seed: dict[int, Result]) -> Arm:
    """A row's stored results, in the form that report.py compares and draws."""
    trials = []
    for seed, result in by_seed.items():
        by_iteration = enumerate(zip(*result["curves"].values(), strict=True), start=1)
        lines = [
            {"iteration": i, "minutes": 0, **dict(zip(result["curves"], xs, strict=True))} for i, xs in by_iteration
        ]
        lines[-1]["eval_success"] = result["success"]
        outcomes = {f"{seed} {deal}": float(won) for deal, won in enumerate(result["wins"])}
        trials.append(Trial(row, seed, {}, lines, outcomes))
    return Arm(row.partition(":")[0], trials)


def compare(table: Table, lr: float, figure: Path | None) -> None:
    rows = {row: by_seed for row, by_seed in table.stored().items() if row.endswith(f"at {lr:g}")}
    found = [arm(row, by_seed) for row, by_seed in rows.items()]
    for seed in table.seeds:
        if len({by_seed[seed]["base"] for by_seed in rows.values() if seed in by_seed}) > 1:
            print(f"\nat {lr:g}, seed {seed}'s warm start was made on more than one kind of CPU")
    if len(found) > 1:
        print(f"\nat {lr:g}\n{arms.markdown(arms.table(found))}")
    whole = [one for one in found if len(one.trials) == len(table.seeds)]  # so that all intervals are of one kind
    if figure and len(whole) > 1:
        figure.write_bytes(charts.rendered(charts.figure(whole, ["success", "checks/winners_true"]), "svg"))


if __name__ == "__main__":
    os.chdir(ROOT)
    sys.argv.append("--resume")
    tables = [Table("tuning", tuning, [0]), Table("teacher", teacher, list(PLAN))]
    measure(tables, __doc__)
    for table in tables:
        table.show({"teacher": ".1%", "thought_true": ".0%", "winners_true": ".0%", "minutes": ".1f"})
    compare(tables[1], COLLAPSE, ROOT / "docs" / "teacher.svg")
    compare(tables[1], BEST, None)
