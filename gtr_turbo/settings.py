"""Where a command's settings come from, and which of them are refused. There is one rule:

    settings = defaults | recipe | inherited | flags

The defaults are those of the algorithm and the model, in config.py. The recipe is the task's.
A command inherits from the folder that it reads: a run, or rollouts.
"""

import importlib.util
import math
import numbers
from pathlib import Path
from typing import Any

import envs
from envs import UserError
from envs.common import secrets
from envs.common.files import load_json
from gtr_turbo import config, folders, migrate, records
from gtr_turbo.config import ALGORITHMS, FIELDS, PLACEMENTS, Config, dashed, marked

Values = dict[str, Any]

# --from inherits the settings that made the warm start, which no flag may change, and the problems.
WARM_START = ["task", "model", "demos", "processor_option", "nano_spread"]
WARM_START += ["sft_steps", "sft_batch", "sft_lr", "sft_clip"]
PROBLEMS = ["seed", "task_option", "data", "split", "eval_data", "eval_split", "lora_rank"]
BEFORE_RL = {*WARM_START, *PROBLEMS, "hold_out", "context"}


def resolve(stage: str, flags: Values, gpu: bool = False) -> Config:
    """The settings of a script with these flags."""
    cfg = stack(layers(stage, flags, gpu))
    check(cfg, stage, flags)
    return cfg


def layers(stage: str, flags: Values, gpu: bool) -> dict[str, Values]:
    """What overrides `Config()`, by the name that --print-config gives it. A later layer wins."""
    keywords = folders.KEYWORDS if stage == "train" else ["nano"]  # by hand, `merged` is a folder
    flags = folders.with_absolute_paths(flags, Path.cwd(), keywords)
    if "rollouts" in flags:  # they hold the recipe's values, and the task's code is not needed
        return {"inherited": of_rollouts(flags), "flag": flags}

    out = flags.get("out") or "runs/" + flags.get("task", "").rpartition(":")[2].lower()
    inherited = of_run(Path(out), flags) if stage == "train" else of_model(stage, flags)
    told = inherited | flags
    if stage == "rollout" and "model" in flags and "task" not in told:
        raise UserError(f"{flags['model']} is no model of a run, so give its --task")
    task = envs.find(told["task"]) if "task" in told else envs.Task
    check_recipe(task.recipe, f"{task.__name__}.recipe")
    check_recipe(task.nano_recipe, f"{task.__name__}.nano_recipe")

    # play.py shows nano's form of a task only if asked to.
    default_model = task.recipe.get("model", config.PAPER_MODEL) if gpu or stage == "play" else "nano"
    model = told.get("model") or default_model
    nano = is_nano(model)
    recipes = [task.recipe, task.nano_recipe] if nano else [task.recipe]
    algo = (flatten(recipes) | told).get("algo", "ppo")
    defaults = ALGORITHMS[algo]
    if nano:
        defaults = config.NANO | defaults | (config.NANO_PPO if algo == "ppo" else {})
    defaults = defaults | {"model": model, "out": out if stage == "train" else ""}
    placement = (defaults | flatten(recipes, algo) | told).get("placement", Config().placement)
    recipe = flatten(recipes, algo, placement)
    recipe.pop("model", None)

    found = {"default": defaults, "recipe": recipe, "inherited": inherited}
    if stage in ("rollout", "play"):
        found["evaluation"] = to_evaluate(stage, stack(found | {"flag": flags}), flags, inherited)
    return found | {"flag": flags}


def updated(values: Values, changes: Values) -> Values:
    """`values | changes`, but that a setting such as --task-option adds its keys to those it had."""
    added = {name: values.get(name, {}) | new for name, new in changes.items() if isinstance(new, dict)}
    return values | changes | added


def stack(found: dict[str, Values]) -> Config:
    values = vars(Config())
    for source, layer in found.items():
        values = values | layer if source == "inherited" else updated(values, layer)  # it is complete
    return Config(**values)


def flatten(recipes: list[Values], *sections: str) -> Values:
    """One dict of a task's recipes. A section named for an algorithm or a placement is for that alone."""
    flat: Values = {}
    for recipe in recipes:
        flat = updated(flat, {name: value for name, value in recipe.items() if name in FIELDS})
        flat = updated(flat, flatten([recipe[name] for name in sections if name in recipe], *sections))
    return flat


def is_nano(model: str) -> bool:
    """Whether a model is nano or descends from it, which its config records."""
    configs = [load_json(folder / "config.json") for folder in folders.bases(Path(model))[:1]]
    return model == "nano" or any(one.get("gtr_turbo_recipe") == "nano" for one in configs)


def to_evaluate(stage: str, cfg: Config, flags: Values, inherited: Values) -> Values:
    """Without --train, rollout.py and play.py evaluate as train.py does."""
    values = {} if cfg.train else cfg.evaluation()
    if not cfg.train and "split" in flags and "eval_data" not in flags:
        values["eval_split"] = flags["split"]
    if stage == "play":
        return values | {"episodes": 3, "temperature": 0.0, "group_size": 1}

    # Unless it repeats a run's evaluation, rollout.py plays a finite split whole.
    repeats = inherited.get("eval_episodes") and "eval_split" in inherited
    repeats = repeats and not flags.keys() & {"split", "eval_split", "group_size"}
    if cfg.task and not (cfg.train or repeats or "episodes" in flags):
        problems = Config(**vars(cfg) | values).make_env(train=False).problems
        values["episodes"] = flags.get("group_size", 1) * (problems or values["episodes"])
    return values


# What is inherited


def without(stored: Values, *names: str) -> Values:
    return {name: value for name, value in stored.items() if name not in names}


def inheritable(stored: Values, flags: Values) -> Values:
    """Stored settings, but for the local ones, and those about other data than the flags name."""
    stored = without(stored, *marked("local"))
    if flags.get("data", stored["data"]) != stored["data"]:
        return without(stored, "split", "eval_data", "eval_split")
    if flags.get("eval_data", stored["eval_data"]) != stored["eval_data"]:
        return without(stored, "eval_split")
    return stored


def of_rollouts(flags: Values) -> Values:
    stored = migrate.settings(records.read_header(flags["rollouts"]))
    if stored["temperature"] == 0:
        raise UserError(f"the rollouts in {flags['rollouts']} are greedy; to train, give rollout.py --train")
    if flags.get("placement", stored["placement"]) != stored["placement"] and "beta" not in flags:
        raise UserError(f"the rollouts' beta is for --placement {stored['placement']}; give a --beta too")
    return without(stored, *marked("local") - {"token_budget", "env_workers"})


def of_run(folder: Path, flags: Values) -> Values:
    """What train.py inherits: the settings of the run that it resumes, or those of --from."""
    if not (folders.started(folder) and folders.is_run(folder)):
        return of_warm_start(Path(flags["from_"]), flags) if flags.get("from_") else {}

    # The run's flags and its model are left out, so runs.py refuses a command that lacks a fixed one.
    # Otherwise one that was meant as a new run would resume another.
    about = migrate.description(folder)
    stored = without(about["settings"], *marked("local"))
    to_repeat = {"model", *about["given"]} - {"eval_data", "eval_split", "eval_seed", "eval_temperature"}
    if "from_" in flags:
        to_repeat -= {*WARM_START, *PROBLEMS}
    stored["task_option"] = {
        key: value for key, value in stored["task_option"].items() if f"task_option.{key}" not in to_repeat
    }
    kept = binding(folder) - to_repeat | {"task_option"}
    return {name: value for name, value in stored.items() if name in kept}


def binding(folder: Path) -> set[str]:
    """The settings that a run has used. Until it plays, they are those of its warm start."""
    return set(FIELDS) if (folder / "metrics.jsonl").exists() else BEFORE_RL


def of_warm_start(run: Path, flags: Values) -> Values:
    if not (folders.is_run(run) and (run / "base").is_dir()):
        raise UserError(f"--from {run} holds no run whose warm start has finished")
    stored = inheritable(migrate.description(run)["settings"], flags)
    for name in flags.keys() & WARM_START:
        if flags[name] != stored[name]:
            raise UserError(f"the warm start of {run} has {dashed(name)} {stored[name]}, not {flags[name]}")
    return {name: value for name, value in stored.items() if name in WARM_START + PROBLEMS}


def of_model(stage: str, flags: Values) -> Values:
    """A run's model plays that run's task with that run's settings."""
    run = folders.run_of(Path(flags["model"])) if flags.get("model") else None
    if run is None or stage not in ("rollout", "play"):
        return {}
    stored = without(inheritable(migrate.description(run)["settings"], flags), "hold_out", "dtype")
    if flags.get("task", stored["task"]) != stored["task"]:
        return {}
    if flags.get("algo", stored["algo"]) != stored["algo"]:  # it has constants of its own
        stored = without(stored, *FIELDS.keys() - BEFORE_RL - {"max_new_tokens"})
    if "data" in flags and stored.get("eval_data") and not flags.get("train"):
        stored = without(stored, "eval_data", "eval_split")  # it evaluates on the data that it is given

    # A run may come from a stranger, so code that lies in it must be named.
    unnamed = without(stored["task_option"], *flags.get("task_option", {}))
    unnamed["task"] = "" if "task" in flags else stored["task"]
    for value in ",".join(map(str, unnamed.values())).split(","):
        file, is_code, _ = value.partition(".py:")
        if is_code and Path(file).resolve().is_relative_to(run) and not flags.get("trust_remote_code"):
            raise UserError(f"the run's task runs code that came with it; to allow that, name {value} in a flag")
    return stored


def kept(flags: Values, gpu: bool) -> list[str]:
    """What a resumed run inherits, and the same command would not give a new run."""
    found = layers("train", flags, gpu)
    cfg, new = stack(found), stack(found | {"inherited": {}})
    names = [name for name in found["inherited"] if vars(cfg)[name] != vars(new)[name]]
    return [f"{dashed(name)} {vars(cfg)[name]}" for name in names if cfg.uses(name)]


# What is refused


def complaint(name: str, value: Any) -> str:
    """What is wrong with a value for a setting, be it a flag's or a recipe's. Empty if nothing is."""
    marks, kind = FIELDS[name].metadata, type(getattr(Config(), name))
    kinds: dict[type, Any] = {float: numbers.Real, int: numbers.Integral, bool: numbers.Integral}
    if not isinstance(value, kinds.get(kind, kind)):
        return f"must be of the type {kind.__name__}"
    if marks["choices"] and value not in marks["choices"]:
        return f"is unknown; choose one of {', '.join(marks['choices'])}"
    if kind in (int, float):
        low, high, positive = marks["low"], marks["high"], marks.get("positive")
        if not low <= value <= high or abs(value) == math.inf or (positive and value == 0):
            return f"is out of range {'(' if positive else '['}{low}, {high}]"
    return ""


def check_recipe(recipe: Any, where: str) -> None:
    """Hold a task's recipe to the rules for flags."""
    if not isinstance(recipe, dict):
        raise UserError(f"{where} must be a dict of settings")
    for name, value in recipe.items():
        if name in ALGORITHMS or name in PLACEMENTS:
            check_recipe(value, where)
        elif name not in FIELDS:
            raise UserError(f"{where} has an unknown setting {name!r}")
        elif wrong := complaint(name, value):
            raise UserError(f"{where} has {name} {value!r}, which {wrong}")


def check(cfg: Config, stage: str, flags: Values) -> None:
    """Refuse flags that would do nothing, and settings that contradict each other."""
    secrets.check(cfg.task_option)
    for name, value in flags.items():
        if not cfg.uses(name):
            flag = dashed(f"no_{name}" if value is False else name)
            raise UserError(f"{flag} needs {FIELDS[name].metadata['needs'].flags}")
    for name, package in (("wandb", "wandb"), ("corrector", "openai")):
        if vars(cfg)[name] not in ("", "solver") and importlib.util.find_spec(package) is None:
            raise UserError(f"{dashed(name)} needs a package: pip install {package}")

    trains = stage == "train" or (stage == "rollout" and cfg.train)
    estimators = config.DISTILLING if cfg.distils else config.GUIDING
    idle_estimator = "estimator" in flags and cfg.guides_by_loss and not flags.keys() & {"placement", "rollouts"}
    refusals = {
        "--estimator does not change training under --placement loss; give another --placement": idle_estimator,
        f"--estimator {cfg.estimator} does not go with --algo {cfg.algo}": cfg.estimator not in estimators,
        "--algo opd has no reward for --guidance kl to change": cfg.distils and cfg.guidance == "kl",
        "--placement reward needs --algo ppo": flags.get("placement") == "reward" and not cfg.has_critic,
        "--no-freeze-vision needs --lora-rank 0": flags.get("freeze_vision") is False and cfg.lora_rank,
        "give data and split as --data and --split": cfg.task_option.keys() & {"data", "split"},
        "--dual-clip must be 0 or above 1": 0 < cfg.dual_clip <= 1,
        f"--max-new-tokens leaves no room for a prompt in --context {cfg.context}": cfg.max_new_tokens >= cfg.context,
        "a temperature must be 0 or at least 0.01": 0 < cfg.temperature < 0.01 or 0 < cfg.eval_temperature < 0.01,
        "--temperature 0 is greedy, and training must sample": stage == "train" and cfg.temperature == 0,
        f"--algo {cfg.algo} needs a --group-size of at least 2": trains and cfg.compares_groups and cfg.group_size < 2,
        f"--episodes must be a multiple of --group-size {cfg.group_size}": (
            trains and "episodes" in flags and cfg.episodes % cfg.group_size
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise UserError(message)
    for model in (cfg.model, cfg.teacher, cfg.from_ and f"{cfg.from_}/base"):
        if cfg.task and not cfg.rollouts and (run := folders.run_of(Path(model))):
            check_split(cfg, run)


def check_split(cfg: Config, run: Path) -> None:
    """A run's model keeps the options by which its task told seen problems from unseen ones."""
    before = Config(**migrate.description(run)["settings"])
    for name in envs.find(cfg.task).split_options if before.task == cfg.task else ():
        old, new = (getattr(one.make_env(train=False), name) for one in (before, cfg))
        if old != new:
            advice = f"so that unseen problems stay unseen, give --task-option {name}={old}"
            raise UserError(f"the model of {run} was trained with another {name}; {advice}")
