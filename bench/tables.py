"""The commands behind the learning results of docs/results.md. bench/learning.py runs them.

A row is a name and a command, which also gets --seed and --out. In it, @NAME is the folder of
another row with the same seed, so the rows of a seed share a warm start.
A table is some rows on some seeds, and compares each row with its first.
"""

from dataclasses import dataclass


@dataclass
class Table:
    seeds: range
    rows: list[str]
    shown: str  # the metrics to show beside success


ROWS: dict[str, str] = {}
TABLES: dict[str, Table] = {}

# The study on Tricks. Its plan was fixed before the reported runs:
#
# - Each method gets the five settings of GRID, on the tuning seeds.
# - Its best is the one with the highest mean final success. It has one over all five, and one at the
#   collapsing rate. A tie goes to the setting that comes first.
# - Those two run on all reported seeds, and no seed is dropped.
# - The measure is the last agent's greedy success, as a difference paired by seed, with Student's 95%
#   interval. A claim holds if its interval excludes 0.
# - An ablation changes one flag of a method's best setting at the collapsing rate: the estimators
#   that of the paper's form in the advantage, and the others that of the loss form.
# - The hard level is chosen by PPO's score alone, and then goes the same way.

TUNING, REPORTED = range(1, 4), range(11, 21)
THOUGHTS = "eval_checks/thought_true teacher_success"
TRICKS = "train.py --task tricks --sampler transformers"
ROWS["warm"] = f"{TRICKS} --iterations 0 --guidance none"
ROWS["ppo-alone"] = f"{TRICKS} --from @warm --guidance none"
ROWS["merged-teacher"] = f"{TRICKS} --from @warm"
TABLES["collapse"] = Table(REPORTED, ["ppo-alone", "merged-teacher", "warm"], THOUGHTS)

PIXELS = f"{TRICKS} --task-option pixels=true --sft-steps 800"
ROWS["pixels-warm"] = f"{PIXELS} --iterations 0 --guidance none"
ROWS["pixels-ppo"] = f"{TRICKS} --from @pixels-warm --guidance none"
ROWS["pixels-default"] = f"{TRICKS} --from @pixels-warm"
TABLES["pixels"] = Table(range(1, 2), ["pixels-ppo", "pixels-default", "pixels-warm"], THOUGHTS)

COLLAPSING = "4e-4"
METHODS = {  # each with the flag for the weight of its guidance, and a low, a middle and a high one
    "gtr": ("--guidance corrector --sft-weight", 0.3, 1, 3),
    "sft": ("--guidance sft --sft-weight", 0.3, 1, 3),
    "reward": ("--placement reward --beta", 1, 10, 100),
    "advantage": ("--placement advantage --beta", 1, 10, 100),
    "loss": ("--placement loss --beta", 1, 3, 10),
    "static": ("--teacher static --placement loss --beta", 0.3, 1, 3),
}

# Each method has five settings. A row's name is METHOD-RATE, or METHOD-RATE-wWEIGHT.
SHORT = f"{TRICKS} --from @warm --iterations 16 --eval-every 16"
GRID = {f"ppo-{lr}": f"{SHORT} --lr {lr} --guidance none" for lr in ("2.5e-5", "5e-5", "1e-4", "2e-4", COLLAPSING)}
for method, (flags, low, middle, high) in METHODS.items():
    settings = [("2.5e-5", low), ("1e-4", low), ("1e-4", middle)]
    settings += [(COLLAPSING, middle), (COLLAPSING, high)]
    for lr, weight in settings:
        GRID[f"{method}-{lr}-w{weight}"] = f"{SHORT} --lr {lr} {flags} {weight}"
ROWS |= GRID
TABLES["tuning"] = Table(TUNING, list(GRID), THOUGHTS)

# What the tuning chose. A test holds these lists to the plan's rule.
HIGH = ["ppo-4e-4", "gtr-4e-4-w1", "sft-4e-4-w1", "reward-4e-4-w100", "advantage-4e-4-w100"]
HIGH += ["loss-4e-4-w3", "static-4e-4-w1"]
BEST = ["ppo-2.5e-5", "gtr-2.5e-5-w0.3", "sft-2.5e-5-w0.3", "reward-2.5e-5-w1"]
BEST += ["advantage-2.5e-5-w1", "loss-1e-4-w3", "static-2.5e-5-w0.3"]
_, GTR, SFT, _, ADVANTAGE, LOSS, STATIC = HIGH
TABLES["high-rate"] = Table(REPORTED, HIGH, f"{THOUGHTS} minutes")
TABLES["best-rate"] = Table(REPORTED, BEST, f"{THOUGHTS} minutes")
TABLES["against-static"] = Table(REPORTED, [STATIC, LOSS], THOUGHTS)
TABLES["against-gtr"] = Table(REPORTED, [GTR, SFT], THOUGHTS)
TABLES["against-sft"] = Table(REPORTED, [SFT, ADVANTAGE, LOSS], THOUGHTS)

ABLATIONS = {
    "linear": f"{ROWS[LOSS]} --method linear",
    "ema": f"{ROWS[LOSS]} --weighting ema",
    "whole-reply": f"{ROWS[LOSS]} --scope reply",
    "scale-0.5": f"{ROWS[LOSS]} --merge-scale 0.5",
    "scale-1.5": f"{ROWS[LOSS]} --merge-scale 1.5",
}
ESTIMATORS = {name: f"{ROWS[ADVANTAGE]} --estimator {name}" for name in ("raw", "abs", "k3", "forward", "token-clip")}
ROWS |= ABLATIONS | ESTIMATORS
TABLES["ablations"] = Table(REPORTED, [LOSS, *ABLATIONS], THOUGHTS)
TABLES["estimators"] = Table(REPORTED, [ADVANTAGE, *ESTIMATORS], THOUGHTS)

# The hard level. Each method has three settings.

ROWS["hard-warm"] = f"{TRICKS} --task-option level=hard --iterations 0 --guidance none"
HARD = f"{TRICKS} --from @hard-warm --iterations 40 --eval-every 40"
HARD_GRID = {f"hard-ppo-{lr}": f"{HARD} --lr {lr} --guidance none" for lr in ("1e-5", "2.5e-5", "5e-5")}
for lr, weight in [("2.5e-5", 1), ("5e-5", 1), ("1e-4", 3)]:
    HARD_GRID[f"hard-loss-{lr}-w{weight}"] = f"{HARD} --lr {lr} --placement loss --beta {weight}"
ROWS |= HARD_GRID
TABLES["hard-tuning"] = Table(TUNING, list(HARD_GRID), THOUGHTS)
TABLES["hard"] = Table(REPORTED, ["hard-ppo-2.5e-5", "hard-loss-5e-5-w1", "hard-warm"], THOUGHTS)

ROWS["hard-long"] = f"{TRICKS} --from @hard-warm --iterations 320 --eval-every 40"
ROWS["hard-long"] += " --lr 2.5e-5 --guidance none"
TABLES["hard-long"] = Table(range(1, 2), ["hard-long"], THOUGHTS)

# The other tables


def tested(name: str, task: str, flags: str, episodes: int) -> str:
    """Add a row that trains with these flags, and ends with greedy play. Returns its name."""
    evaluation = f"--eval-episodes {episodes} --eval-temperature 0 --eval-every 100"
    ROWS[name] = f"train.py --task {task} --sampler transformers {evaluation} {flags}"
    return name


def family(name: str, task: str, warm: str, runs: dict[str, str], episodes: int) -> list[str]:
    """Add a warm start, NAME-warm, and runs from it, NAME-RUN. Returns their names."""
    names = [tested(f"{name}-warm", task, f"{warm} --iterations 0", episodes)]
    for run, flags in runs.items():
        names.append(tested(f"{name}-{run}", task, f"--from @{name}-warm {flags}", episodes))
    return names


# Tricks with a pretrained model. The first teacher is the agent itself, so the rate warms up.

SMOL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_TRICKS = "tricks --context 256 --token-budget 1400 --max-new-tokens 72"
SMOL_WARM = f"{SMOL} --lora-rank 16 --sft-steps 100 --sft-batch 6 --sft-lr 1.5e-3"
SMOL_METHODS = {
    "ppo": "--guidance none",
    "loss": "--placement loss --beta 30",
    "advantage": "--placement advantage --beta 100",
    "reward": "--placement reward --beta 100",
    "static": "--teacher static --placement loss --beta 30",
}


def smol(lr: str, *methods: str) -> dict[str, str]:
    sizes = "--iterations 10 --episodes 8 --minibatches 2 --warm-up 0.3"
    rate = f"--lr {lr} --value-lr {lr} --final-lr {lr}"
    return {f"{method}-{lr}": f"{sizes} {rate} {SMOL_METHODS[method]}" for method in methods}


runs = smol("6e-4", "ppo") | smol("1e-3", "ppo", "loss") | smol("1.5e-3", "ppo")
rows = family("smol-tuning", SMOL_TRICKS, SMOL_WARM, runs, 100)
TABLES["smol-tuning"] = Table(range(1), rows, "eval_checks/thought_true")
runs = smol("6e-4", "ppo", "loss") | smol("1e-3", "ppo", "loss", "advantage")
rows = family("smol", SMOL_TRICKS, SMOL_WARM, runs, 200)
TABLES["smol"] = Table(range(2, 4), rows, "eval_checks/thought_true")
rows = family("smol", SMOL_TRICKS, SMOL_WARM, smol("1e-3", "reward", "static"), 200)
TABLES["smol-more"] = Table(range(2, 3), rows, "eval_checks/thought_true")

# The card games, from pixels

rows = family("points24", "points24", "", {"ppo": "--guidance none", "default": ""}, 2000)
rows += family("points24-longer", "points24", "--sft-steps 8300", {}, 2000)  # as long as a whole run
shown = "eval_return eval_checks/cards_read warm_start_minutes minutes"
TABLES["points24"] = Table(range(2, 5), rows, shown)

for name, task, warm, episodes in [
    ("numberline", "numberline", "", 500),
    ("ezpoints", "ezpoints", "", 500),
    ("ezpoints-brief", "ezpoints", "--sft-steps 30", 500),
    ("blackjack", "blackjack", "", 10_000),
]:
    rows = family(name, task, warm, {"default": ""}, episodes)
    TABLES[name] = Table(range(2, 5), rows, "eval_return")

loss = "--placement loss --beta 3"
runs = {"loss": loss, "loss-on-reply": f"{loss} --scope reply --temperature 1"}
rows = family("ezpoints-brief", "ezpoints", "--sft-steps 30", runs, 500)
TABLES["ezpoints-rescue"] = Table(range(2, 3), rows, "eval_return")

# BabyAI and visual search

rows = family("babyai", "babyai", "", {"ppo": "--guidance none", "default": ""}, 300)
rows += family("babyai-bot", "babyai --task-option wander=false", "", {}, 300)
TABLES["babyai"] = Table(range(1, 4), rows, "eval_checks/front_seen eval_checks/target_seen minutes")

ablations = ["baseline", "no_crop", "black_image", "no2_noviz", "no23_multi_round"]
runs = {name: f"--task-option ablation={name}" for name in ablations} | {"kl": "--guidance kl"}
rows = family("vstar", "vstar", "", runs, 500)
rows += [tested("vstar-no123_rethink", "vstar --task-option ablation=no123_rethink", "", 500)]
TABLES["vstar"] = Table(range(3, 6), rows, "eval_scores/format minutes")

# Distillation

SCHEDULES = {
    "vanilla": "--schedule vanilla",
    "turnopd": "",
    "tcod": "--schedule tcod --tcod-eta 2",  # its cap then ends near the paper's share of the limit
    "depth-control": "--no-turn-weights",
    "turn-weights": "--no-depth-control",
}
ERRAND = "examples/errand.py:Errand"
OPD = "--from @errand-warm --algo opd --teacher @errand-teacher-warm/base"
rows = family("errand", ERRAND, "", {}, 500)
rows += family("errand-teacher", ERRAND, "--sft-steps 500", {}, 500)
rows += [tested(f"errand-{name}", ERRAND, f"{OPD} {SCHEDULES[name]}", 500) for name in SCHEDULES]
TABLES["distill"] = Table(range(2, 5), rows, "turns_played minutes")

DEADLINE = f"{ERRAND} --task-option deadline=14"
runs = {
    "student": "--from @errand-warm --iterations 0",
    "teacher": "--from @errand-teacher-warm --iterations 0",
    "vanilla": f"{OPD} --schedule vanilla",
    "turnopd": OPD,
}
rows = [tested(f"deadline-{name}", DEADLINE, flags, 500) for name, flags in runs.items()]
TABLES["deadline"] = Table(range(2, 5), rows, "turns_played minutes")

# Data sets. First: python examples/sums_data.py runs/sums-data

SUMS = "dataset --data runs/sums-data --task-option reward=examples/sums_reward.py:score"
SUMS += " --task-option 'system=Be brief.' --max-new-tokens 28"
GRPO = "--iterations 12 --episodes 48 --group-size 6 --lr 4e-4 --reference-weight 0"
runs = {"grpo": GRPO, "kl": f"{GRPO} --guidance kl --placement loss --beta 0.1"}
rows = family("sums", SUMS, f"{SMOL} --lora-rank 8", runs, 300)
TABLES["sums"] = Table(range(1, 2), rows, "minutes")

# Tools. First: python examples/calculator.py runs/calculator-data

ARITHMETIC = "dataset --data runs/calculator-data/problems.jsonl --max-new-tokens 56"
ARITHMETIC += r" --task-option 'system=Answer in \boxed{}.'"
TOOL = f"{ARITHMETIC} --task-option tools=examples/calculator.py:calculate --task-option turns=2"
TRACES = f"{SMOL} --lora-rank 8 --demos runs/calculator-data/traces.jsonl"
TRACES += " --sft-batch 2 --sft-lr 1.3e-3"
GRPO = "--episodes 24 --group-size 6 --lr 1.5e-4 --temperature 0.7 --reference-weight 0"
for seed, steps, iterations in [(2, 4, 14), (1, 6, 8)]:
    name, runs = f"calculator{steps}", {"grpo": f"{GRPO} --iterations {iterations}"}
    rows = family(name, TOOL, f"{TRACES} --sft-steps {steps}", runs, 100)
    test = f"--model @{name}-grpo/agent --sampler transformers --temperature 0 --episodes 100"
    ROWS[f"{name}-no-tool"] = f"rollout.py --task {ARITHMETIC} --task-option tools= {test}"
    TABLES[name] = Table(range(seed, seed + 1), [*rows, f"{name}-no-tool"], "minutes")
