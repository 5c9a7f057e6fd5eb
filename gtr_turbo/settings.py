"""Where a command's settings come from, which of them are refused, and how --print-config shows them.

`layers` is the whole list of what overrides the defaults in config.py. No flag changes another setting, but for the
three that choose a recipe: --task, --algo and --model.
"""

import contextlib
import importlib.util
import os
from pathlib import Path
from typing import Any

import envs
from envs import UserError
from envs.common.files import load_json
from gtr_turbo import config, folders, records
from gtr_turbo.config import ALGORITHMS, FIELDS, NANO, PAPER_MODEL, Config, complaint, dashed

Values = dict[str, Any]
STORED = "stored"  # the layer that comes from a run's folder, from --from, from --rollouts or from --model's run

# These settings made a run's warm start. --from takes them all, and a flag may change only the second kind.
BOUND = ["task", "model", "sft_steps", "sft_batch", "sft_lr", "sft_clip", "demos", "processor_option", "nano_spread"]
PROBLEMS = ["task_option", "data", "split", "ablation", "eval_data", "eval_split", "hold_out"]
INHERITED = ["seed", *PROBLEMS, "lora_rank"]

PPO_ONLY = "value_lr detach_value gamma gae_lambda thought_weight value_clip value_weight valid_reward invalid_reward"

# The layers


def layers(stage: str, given: Values, gpu: bool) -> dict[str, Values]:
    """All that overrides the defaults, by the name that --print-config gives it. A later layer wins."""
    stored = stored_for(stage, given)
    if stage not in FIELDS["task"].metadata["stages"]:  # the stages after rollout.py follow their rollouts
        return {STORED: stored, "flag": given}

    task = envs.find(given["task"]) if "task" in given else envs.Task  # --print-config needs none
    asked = stored | given
    check_recipes(task)
    algo = asked.get("algo", task.recipe.get("algo", "ppo"))
    large = gpu or stage == "play"  # play.py shows nano's form of a task only if asked to
    model = asked.get("model") or (task.recipe.get("model", PAPER_MODEL) if large else "nano")
    nano = is_nano(model)
    return {
        f"--algo {algo}": ALGORITHMS[algo],
        "the task's recipe": for_algo(task.recipe, algo),
        "nano's defaults": for_algo(NANO, algo) if nano else {},
        "the task's nano_recipe": for_algo(task.nano_recipe, algo) if nano else {},
        f"{stage}.py": {"model": model} | script_defaults(stage, given, task.recipe),
        STORED: stored,
        "flag": given,
    }


def stack(found: dict[str, Values]) -> Config:
    """Apply layers to the defaults. Options such as --task-option add up, but stored ones are complete."""
    cfg = Config()
    for source, values in found.items():
        for name, value in values.items():
            if name not in FIELDS:
                raise UserError(f"the {source} settings have an unknown one, {name!r}")
            if isinstance(value, dict) and source != STORED:
                value = getattr(cfg, name) | value
            setattr(cfg, name, value)
    cfg.task_option = config.without_secrets(cfg.task_option)  # a recipe may hold one
    return cfg


def resolve(stage: str, given: Values, gpu: bool = False) -> Config:
    """The settings of a command with these flags."""
    cfg = stack(layers(stage, given, gpu))
    check(cfg, given)
    if stage == "train" or (stage == "rollout" and cfg.train):
        check_groups(cfg, given)
    if stage in ("guidance", "ppo") and "teacher" in given and Path(cfg.teacher).is_dir():
        cfg.teacher = str(Path(cfg.teacher).resolve())  # by hand, even `merged` is a folder
    if stage == "rollout" and not cfg.train and "episodes" not in given:  # a benchmark is played whole
        with contextlib.suppress(UserError):  # what is wrong with the task shows when it is played
            cfg.episodes = cfg.group_size * (cfg.make_env(train=False).problems or cfg.episodes)
    return cfg


def kept(given: Values, gpu: bool) -> list[str]:
    """The settings that a run which goes on has stored, and that the same command would not give a new run today."""
    found = layers("train", given, gpu)
    cfg, afresh = stack(found), stack(found | {STORED: {}})
    names = [name for name in found[STORED] if getattr(cfg, name) != getattr(afresh, name) and name not in idle(cfg)]
    return [] if cfg.from_ else [f"{dashed(name)} {getattr(cfg, name)}" for name in names]


def for_algo(recipe: Values, algo: str) -> Values:
    """A recipe may keep settings under an algorithm's name. Those apply to that algorithm only."""
    return {name: value for name, value in recipe.items() if name not in ALGORITHMS} | recipe.get(algo, {})


def is_nano(model: str) -> bool:
    """Whether a model is nano or descends from it, which its config records. Only the choice of recipe asks."""
    return model == "nano" or any(
        load_json(folder / "config.json").get("gtr_turbo_recipe") == "nano" for folder in folders.bases(Path(model))[:1]
    )


def script_defaults(stage: str, given: Values, recipe: Values) -> Values:
    """What one script does otherwise than the rest."""
    if stage == "train":
        return {"out": default_out(given.get("task", ""))}
    split = {} if given.get("train") or "eval_data" in given else {"eval_split": given.get("split", "")}
    if stage == "play":
        return {"episodes": 3, "temperature": 0.0, "group_size": 1} | split
    if stage == "rollout" and not given.get("train"):  # one try at each problem, at a benchmark's own temperature
        temperature = {"temperature": recipe["eval_temperature"]} if "eval_temperature" in recipe else {}
        return {"group_size": 1} | temperature | split
    return {}


def default_out(task: str) -> str:
    return "runs/" + task.rpartition(":")[2].lower()


# Stored settings


def stored_for(stage: str, given: Values) -> Values:
    """What a command takes from a folder: its rollouts, its model's run, the run that it goes on with, or --from."""
    if "rollouts" in given:
        return of_rollouts(given["rollouts"])
    if stage in ("rollout", "play") and given.get("model") and (run := folders.run_of(Path(given["model"]))):
        return of_models_run(run, given)
    if stage != "train" or "task" not in given:
        return {}
    folder = Path(given.get("out", default_out(given["task"])))
    if started(folder):
        return of_run(folder, given)
    if given.get("from_"):
        return of_warm_start(Path(given["from_"]), given)
    return {}


def of_rollouts(folder: str | Path) -> Values:
    """The settings that some rollouts were played under, without those that a later stage chooses for itself."""
    stored = config.completed(records.read_header(folder)["settings"])
    if stored["temperature"] == 0:
        raise UserError(f"the rollouts in {folder} are greedy; training needs rollout.py --temperature above 0")
    free = {name for name, field in FIELDS.items() if field.metadata.get("free")}
    its_own = free - {"token_budget", "env_workers", "dtype"}
    return {name: value for name, value in stored.items() if name not in its_own}


def stored_in(run: Path, typed: Values) -> Values:
    """A run's settings, with paths that lead from here to where they led then. One that is `typed` again is kept."""
    saved = load_json(run / "config.json")
    stored, then = config.completed(saved["settings"]), Path(saved.get("directory", "."))
    if then.resolve() == Path.cwd():
        return stored

    def files(value: Any) -> Any:  # such as a.py:first,second,b.py:third
        parts = str(value).split(",")
        found = [str(then / part) if os.path.isfile(then / part.partition(":")[0]) else part for part in parts]
        return value if found == parts else ",".join(found)

    paths = [name for name in ("data", "eval_data", "demos", "model") if stored[name] not in ("", "nano")]
    moved: Values = {name: str(then / stored[name]) for name in paths if (then / stored[name]).exists()}
    moved |= {"task": files(stored["task"]), "task_option": {key: files(x) for key, x in stored["task_option"].items()}}
    return stored | {name: value for name, value in moved.items() if typed.get(name) != stored[name]}


def of_run(folder: Path, given: Values) -> Values:
    """A run keeps the defaults that it began with, even if they have changed since.

    Its flags must be given again, and its model must be this machine's default or be named. Otherwise a command that
    was meant as a new run would quietly go on with another. runs.py refuses any difference.
    """
    path = folder / "config.json"
    saved = load_json(path) if path.is_file() else {}
    if "settings" not in saved:
        return {}
    to_repeat = {"out", "model", *saved.get("given", [])}
    if given.get("from_"):
        to_repeat -= {*BOUND, *INHERITED}
    stored = stored_in(folder, given)
    kept = [name for name in fixed_in(folder) if name not in to_repeat]
    kept += {"eval_data", "eval_split"} - set(superseded(stored, given))  # only a flag changes these
    return {name: stored[name] for name in kept}


def of_warm_start(run: Path, given: Values) -> Values:
    """The settings that --from takes from a run."""
    if not ((run / "config.json").is_file() and (run / "base").is_dir()):
        raise UserError(f"--from {run} holds no run whose warm start has finished")
    theirs = stored_in(run, given)
    for name in given.keys() & BOUND:
        if not same(given[name], theirs[name]):
            raise UserError(f"the warm start of {run} has {dashed(name)} {theirs[name]}, not {given[name]}")
    dropped = ["hold_out", *superseded(theirs, given)]  # --no-hold-out is never inherited
    return {name: theirs[name] for name in BOUND + INHERITED if name not in dropped}


def of_models_run(run: Path, given: Values) -> Values:
    """A run's model plays that run's task, with as much room as it had there."""
    theirs = stored_in(run, {"task": given.get("task")})
    if not same(theirs["task"], given.get("task", "")):
        return {}
    for key, value in theirs["task_option"].items():
        file, is_code, _ = str(value).partition(".py:")
        vouched = key in given.get("task_option", {}) or given.get("trust_remote_code")
        if is_code and Path(file).resolve().is_relative_to(run) and not vouched:
            raise UserError(
                f"the run's task runs code that came with it; to allow that, give --task-option {key}={value}"
            )
    dropped = ["hold_out", *superseded(theirs, given)]
    if not given.get("train"):  # a script that evaluates plays the --data and --split that it is given
        dropped += ["split", "eval_split"] if "split" in given else ["split"]
        dropped += ["eval_data", "eval_split"] if "data" in given and theirs["eval_data"] else []
    room = ["context", "max_new_tokens", "repetition_penalty", "eval_temperature"]
    found = {name: theirs[name] for name in PROBLEMS + room if name not in dropped}
    if "eval_temperature" in load_json(run / "config.json").get("given", []) and not given.get("train"):
        found["temperature"] = theirs["eval_temperature"]
    return found


def superseded(stored: Values, given: Values) -> list[str]:
    """The stored settings that were about other data than the flags name."""
    if not same(stored["data"], given.get("data", stored["data"])):
        return ["split", "eval_data", "eval_split"]
    return [] if same(stored["eval_data"], given.get("eval_data", stored["eval_data"])) else ["eval_split"]


def started(folder: Path) -> bool:
    """Whether a folder holds a run that has something to lose."""
    return any((folder / name).exists() for name in ("base", "metrics.jsonl", "state"))


def fixed_in(folder: Path) -> list[str]:
    """The settings that a run can no longer change. Until it plays, they are those of its warm start."""
    used = list(FIELDS) if (folder / "metrics.jsonl").exists() else [*BOUND, *INHERITED, "context"]
    return [name for name in used if not FIELDS[name].metadata.get("free")]


def same(a: Any, b: Any) -> bool:
    """Whether two values of a setting are equal, or are paths to the same place."""
    paths = isinstance(a, str) and not {a, b} & {"", "nano", "merged", "static", "solver"}  # ./merged is not merged
    return a == b or (paths and Path(a).resolve() == Path(b).resolve())


# What is refused


def needs(cfg: Config) -> dict[str, tuple[bool, str]]:
    """For a setting that does not always count: whether it counts in this run, and what it needs."""
    teachers = "--guidance kl or sft, or --algo opd"
    merging = (cfg.has_teacher and cfg.teacher == "merged", f"--teacher merged, under {teachers}")
    clipping = not cfg.distils or cfg.estimator == "sampled"
    placeable = cfg.has_critic or cfg.placement != "reward"  # GRPO has no reward for each turn
    return {
        "teacher": (cfg.has_teacher, teachers),
        "scope": (cfg.guided_by_teacher, "--guidance kl or sft"),
        "corrector": (cfg.guidance == "corrector", "--guidance corrector"),
        "method": merging,
        "weighting": merging,
        "merge_scale": merging,
        "estimator": (cfg.guidance == "kl" or cfg.distils, "--guidance kl or --algo opd"),
        "top_k": (cfg.estimator == "topk", "--algo opd and --estimator topk"),
        **dict.fromkeys(["clip", "clip_high", "dual_clip"], (clipping, "--estimator sampled, under --algo opd")),
        "schedule": (cfg.distils, "--algo opd"),
        "tcod_eta": (cfg.schedule == "tcod", "--schedule tcod"),
        **dict.fromkeys(["depth_control", "turn_weights"], (cfg.schedule == "turnopd", "--schedule turnopd")),
        "beta": (cfg.guidance == "kl", "--guidance kl"),
        "placement": (cfg.guidance == "kl" and placeable, "--guidance kl, and --algo ppo if it is reward"),
        **dict.fromkeys(PPO_ONLY.split(), (cfg.has_critic, "--algo ppo")),
        **dict.fromkeys(["reference", "reference_weight"], (cfg.algo == "grpo", "--algo grpo")),
        "ema_alpha": (cfg.weighting == "ema", "--weighting ema"),
        "density": (cfg.method != "linear", "--method ties"),
        "demos": (cfg.sft_steps > 0, "--sft-steps above 0"),
        "freeze_vision": (cfg.freeze_vision or not cfg.lora_rank, "--lora-rank 0: LoRA covers the language model only"),
    }


def check(cfg: Config, given: Values) -> None:
    """Refuse settings that contradict each other, and flags that would do nothing."""
    for name, (met, what) in needs(cfg).items():
        if name in given and not met:
            flag = dashed(f"no_{name}" if given[name] is False else name)
            raise UserError(f"{flag} needs {what}")
    if "estimator" in given and cfg.guides_by_loss and not given.keys() & {"placement", "rollouts"}:
        advice = "for the paper's form, give --placement advantage and a --beta: the paper's is 1, and nano's 10"
        raise UserError(f"--estimator does not change training under this recipe's --placement loss; {advice}")
    for name, package in (("wandb", "wandb"), ("corrector", "openai")):
        if getattr(cfg, name) not in ("", "solver") and importlib.util.find_spec(package) is None:
            raise UserError(f"{dashed(name)} {getattr(cfg, name)} needs a package: pip install {package}")
    for name in ("data", "split"):  # evaluation must be able to change them
        if name in cfg.task_option:
            raise UserError(f"give {name} as --{name}, not as a --task-option")
    if cfg.estimator not in (config.DISTILLING if cfg.distils else config.GUIDING):
        raise UserError(f"--estimator {cfg.estimator} does not go with --algo {cfg.algo}")
    if cfg.distils and cfg.guidance == "kl":
        raise UserError("--algo opd has no reward for --guidance kl to change; its loss is the KL already")
    if 0 < cfg.dual_clip <= 1:
        raise UserError("--dual-clip must be 0 or above 1")
    if cfg.max_new_tokens >= cfg.context:
        raise UserError(f"--max-new-tokens {cfg.max_new_tokens} leaves no room for a prompt in --context {cfg.context}")
    if 0 < cfg.temperature < 0.01 or 0 < cfg.eval_temperature < 0.01:
        raise UserError("a temperature must be 0 or at least 0.01, the least that vLLM samples at")


def check_groups(cfg: Config, given: Values) -> None:
    """Refuse groups that cannot train. A recipe's episodes may end in a smaller group, but not the user's."""
    if cfg.algo == "grpo" and cfg.group_size < 2:
        raise UserError("--algo grpo compares the episodes of a group, and needs a --group-size of at least 2")
    if "episodes" in given and cfg.episodes % cfg.group_size:
        raise UserError(f"--episodes {cfg.episodes} must be a multiple of --group-size {cfg.group_size}")


def check_recipes(task: type[envs.Task]) -> None:
    """Hold a task's recipes to the rules for flags."""
    for member in ("recipe", "nano_recipe"):
        if not isinstance(recipe := getattr(task, member), dict):
            raise UserError(f"{task.__name__}.{member} must be a dict of settings")
        for name, value in (pair for algo in ALGORITHMS for pair in for_algo(recipe, algo).items()):
            if name not in FIELDS:
                raise UserError(f"{task.__name__}.{member} has an unknown setting {name!r}")
            if wrong := complaint(FIELDS[name], value):
                raise UserError(f"{task.__name__}.{member} has {name} {value!r}, which {wrong}")


# --print-config


def idle(cfg: Config) -> set[str]:
    """The settings that make no difference to a run. Beyond those of `needs`, they may be given all the same."""
    found = {name for name, (met, _) in needs(cfg).items() if not met}
    conditions = {
        "density ema_alpha": "method" not in found,
        "sft_weight": cfg.guidance in ("sft", "corrector"),
        "corrector_concurrency corrector_timeout": cfg.corrector != "solver",
        "vllm_memory prefix_caching": cfg.sampler != "transformers",
        "nano_spread": cfg.model == "nano",
        "sft_batch sft_lr sft_clip": cfg.sft_steps > 0,
        "eval_every eval_seed eval_temperature": cfg.eval_episodes > 0,
    }
    return found | {name for names, met in conditions.items() if not met for name in names.split()}


def table(stage: str, given: Values, gpu: bool) -> str:
    """Each setting that a command will use, with its value and the last layer to set it."""
    cfg = resolve(stage, given, gpu)
    unused = idle(cfg)
    source = {name: layer for layer, values in layers(stage, given, gpu).items() for name in values}
    source |= dict.fromkeys(unused, "flag, but unused")
    lines = []
    for topic, names in config.topics(stage).items():
        used = [name for name in names if name in given or name not in unused]
        lines += ["", f"{topic}:"] if used else []
        lines += [f"  {dashed(name):24} {getattr(cfg, name)!r:31}  {source.get(name, 'default')}" for name in used]
    return "\n".join(lines[1:])
