"""The warm start: supervised tuning on a task's demonstrations, or on your own.

    python sft.py --task points24 --model nano --out runs/by-hand/base
    python sft.py --task points24 --model Qwen/Qwen2.5-VL-3B-Instruct --demos demos.jsonl --out base

An item of --demos is {"picture": "cards/1.png", "prompt": "...", "reply": "..."}, or has LLaVA's
"image" and "conversations", or "images" and "messages". The result is a whole model, with any
adapter merged in. If it is stopped, the same command resumes.
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("sft", __doc__)

import dataclasses
import glob
import itertools
import json
import math
import random
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import envs
from envs import Task, UserError
from envs.common import validation
from envs.common.pool import Fault, Pool, tolerate
from envs.data.demos import exchanges
from gtr_turbo import folders, learner, load, nano, parallel, problems, runs, settings, weights
from gtr_turbo.chat import Chat
from gtr_turbo.cli import progress, say
from gtr_turbo.config import Config, seed_of
from gtr_turbo.policy import Policy, compute_dtype, wide
from gtr_turbo.records import Row, joined, turns_of
from gtr_turbo.score import cross_entropy

SHUFFLED_STEPS = 64  # demonstrations are made, and shuffled, this many batches at a time
PATIENCE = 2048  # an endless task that gives no demonstration in this many episodes has none


def expert_episodes(pool: Pool, chat: Chat, cfg: Config) -> Iterator[Any]:
    """Let the expert play, on seeds of its own. Each rank plays and encodes a shard of the episodes."""
    task, width = pool.rules, min(32, cfg.live_episodes) * parallel.WORLD
    options: Iterator[dict] = itertools.repeat({})
    if task.problems:
        numbers = problems.divide(cfg).training
        numbers = random.Random(seed_of(cfg.seed, "problems")).sample(numbers, len(numbers))
        options = ({"problem": number} for number in numbers)
    grid = {"grid": chat.grid} if task.points else {}
    starts = ((seed_of(cfg.seed, "sft", i), one | grid) for i, one in enumerate(options))

    faults, total = list[str](), 0
    while task.has_expert() and (wave := list(itertools.islice(starts, width))):
        mine = enumerate(parallel.contiguous_shard(wave))
        played = pool.run([(i, validation.expert_episode, start) for i, start in mine])
        played = parallel.all_gather([x if isinstance(x, Fault) else encoded(task, chat, cfg, *x) for x in played])
        total += len(played)
        if new := [fault.message for fault in played if isinstance(fault, Fault)]:
            faults += new
            say("warning: " + tolerate(faults, total, "demonstrations"))
        yield from (one for one in played if not isinstance(one, Fault))


def demonstrations(pool: Pool, chat: Chat, cfg: Config, counts: Counter[str]) -> Iterator[Row]:
    """The rows of the episodes that the expert has not lost. A finite set is played only once.

    `counts` is filled with how many episodes were used, lost by the expert, or unfit for the model.
    """
    task, kept = pool.rules, list[Row]()
    for number, (verdict, rows) in enumerate(expert_episodes(pool, chat, cfg)):
        if number == PATIENCE and not (counts["used"] or task.problems):
            break
        if verdict:
            counts[verdict] += 1
        kept += rows if task.problems else []
        yield from rows
    if counts["unfit"] and not counts["used"]:
        raise UserError(f"no demonstration fits in {chat.room}")
    yield from itertools.cycle(kept)


def account_for(counts: Counter[str]) -> None:
    """Say which of the expert's episodes were left out."""
    if counts["unfit"]:
        say(f"warning: {counts['unfit']} of {counts.total()} demonstrations do not fit the model or --context")
    if counts["lost"]:
        lost = f"the expert lost {counts['lost']} of {counts.total()} episodes, which the warm start left out"
        advice = "If even the best play loses that often, set `luck = True` on the task"
        say(f"warning: {lost}. {advice}" if counts["lost"] > counts.total() / 2 else lost)


def encoded(task: Task, chat: Chat, cfg: Config, turns: list[Any], lost: bool) -> tuple[str, list[Row]]:
    """Whether an episode is used, lost or unfit, and its rows, up to the first turn that does not fit."""
    if not turns or (lost and not task.luck):
        return "lost" if turns else "", []
    rows: list[Row] = []
    for observation, reply in turns:
        reply = chat.calls.written(reply) if turns[0][0].tools else reply
        try:
            row = chat.encode_prompt(task.system, observation, rows[-1] if task.conversation and rows else None)
        except UserError:  # a picture that the model cannot take
            break
        row.reply(chat.encode_reply(reply, observation.prefill))
        if len(row.ids) > chat.context:
            break
        rows = joined(rows, row)
    return "used" if rows else "unfit", rows


def user_demos(env: Task, chat: Chat, cfg: Config) -> Iterator[Row]:
    """The items of --demos, in a new order each epoch. All are checked before the first is used."""
    table, usable = problems.teachable(cfg)
    numbers, ignore = list(usable), str(cfg.task_option.get("ignore", ""))
    if left_out := len(table) - len(numbers):
        say(f"{left_out} of {len(table)} demonstrations are left out, since evaluation has them")
    if not numbers:
        raise UserError(f"{cfg.demos} holds no demonstrations")

    def rows_in(number: int) -> list[Row]:
        rows: list[Row] = []
        try:
            turns = exchanges(table[number], table.folder, env.tool_schemas, ignore)
            for observation, reply in turns:
                row = chat.encode_prompt(env.system, observation, rows[-1] if rows else None)
                row.reply(chat.encode_reply(chat.calls.written(reply) if turns[0][0].tools else reply))
                if len(row.ids) > chat.context:
                    raise UserError(f"it takes {len(row.ids)} tokens, more than {chat.room}")
                rows = joined(rows, row)
        except (UserError, ValueError, TypeError) as error:
            raise UserError(f"{table.place(number)}: {error}") from None
        return rows

    for number in progress("check demos", numbers):
        rows_in(number)
    for epoch in itertools.count():
        random.Random(seed_of(cfg.seed, "demos", epoch)).shuffle(numbers)
        for number in numbers:
            yield from rows_in(number)


def batches(rows: Iterator[Row], cfg: Config) -> Iterator[list[Row]]:
    rng = random.Random(seed_of(cfg.seed, "sft"))
    for start in range(0, cfg.sft_steps, SHUFFLED_STEPS):
        window = list(itertools.islice(rows, min(SHUFFLED_STEPS, cfg.sft_steps - start) * cfg.sft_batch))
        if not window:
            return
        if (tokens := max(turn.tokens for turn in turns_of(window))) > cfg.max_new_tokens:
            say(f"warning: a demonstration's reply takes {tokens} tokens; raise --max-new-tokens")
        rng.shuffle(window)
        yield from (window[i : i + cfg.sft_batch] for i in range(0, len(window), cfg.sft_batch))


def fit(policy: Policy, rows: Iterator[Row], cfg: Config, saved: Path) -> dict[str, Any]:
    """AdamW with 5% warm-up and a cosine to a tenth of --sft-lr. It saves to `saved`, and resumes."""
    params = policy.trainable()
    optimiser = learner.adamw(parallel.param_groups(params.values()), betas=(0.9, 0.98))
    steps = torch.zeros((), dtype=torch.long)
    losses = torch.zeros(20, dtype=torch.float64)  # the latest
    state = {"steps": steps, "losses": losses} | params | learner.moments(optimiser, params)
    if saved.is_dir():
        weights.restore(state, saved)
        say(f"resuming the warm start after step {steps}")

    stop, times, saved_at = parallel.StopRequest(), [time.perf_counter()], time.perf_counter()
    remaining = itertools.islice(enumerate(batches(rows, cfg)), int(steps), 8 if cfg.preflight else None)
    with stop.listening(), progress("warm start", remaining, cfg.sft_steps - int(steps)) as bar:
        for step, batch in bar:
            warm_up = min(1, (step + 1) / (0.05 * cfg.sft_steps))
            cosine = 0.55 + 0.45 * math.cos(math.pi * step / cfg.sft_steps)
            for group in optimiser.param_groups:
                group["lr"] = cfg.sft_lr * warm_up * cosine

            loss = torch.zeros((), device=parallel.DEVICE)
            for part in cross_entropy(policy, batch, cfg.token_budget):
                part.backward()
                loss += part.detach()
            if not math.isfinite(parallel.step(optimiser, cfg.sft_clip, policy.dtype)):
                raise UserError(f"the warm start's gradient is not finite at step {step + 1}; lower --sft-lr")
            policy.features.clear()
            losses[step % 20] = parallel.all_reduce(loss).item() / parallel.WORLD
            steps += 1
            bar.set_postfix_str(f"loss {losses[step % 20]:.3f}", refresh=False)
            times.append(time.perf_counter())

            stopping = parallel.any_rank(stop.asked)
            if stopping or parallel.any_rank(times[-1] - saved_at >= 60 * max(1, cfg.save_minutes)):
                with parallel.atomic(saved) as folder:
                    weights.write_shards(state.items(), folder)
                saved_at = time.perf_counter()
            if stopping:
                raise KeyboardInterrupt

    seconds = [end - start for start, end in itertools.pairwise(times)] or [0.0]
    a_step = statistics.median(seconds) + seconds[0] / SHUFFLED_STEPS  # the first also makes its window's rows
    mean_loss = losses[: int(steps)].mean().item() if steps else None
    return {"steps": int(steps), "loss": mean_loss, "seconds_a_step": a_step}


def place_to_save(policy: Policy, cfg: Config, out: Path) -> Path:
    """Beside `out`, and named for all that decides the warm start, so that no other resumes from it."""
    decisive = {name: vars(cfg)[name] for name in settings.BEFORE_RL}
    decisive["files"] = [runs.digest(envs.file_of(cfg.task)), policy.base_files.fingerprint, runs.inputs(cfg)]
    if cfg.demos and Path(cfg.demos).exists():
        decisive["demos"] = runs.inputs(Config(data=cfg.demos))
    key = runs.sha256(json.dumps(decisive, sort_keys=True))[:16]
    return out.resolve().with_name(f".{out.name}.warm-start-{key}")


def set_processor_options(chat: Chat, options: dict[str, str]) -> None:
    for key, text in options.items():
        if not (chat.sees and hasattr(chat.processor.image_processor, key)):
            raise UserError(f"--processor-option: the model's image processor has no setting {key!r}")
        try:
            pictures, value = chat.processor.image_processor, json.loads(text)
            setattr(pictures, key, type(pictures.size)(**dict(pictures.size) | value) if key == "size" else value)
        except (ValueError, TypeError):
            raise UserError(f"--processor-option {key} takes JSON, like the setting's own") from None


def check_task(pool: Pool, chat: Chat, cfg: Config) -> None:
    """Encode some problems and play a reply, so that what cannot work shows before the warm start."""
    causes, tries = list[str](), 32
    for seed in range(tries):  # a few bad problems are no reason to stop, but a rollout stops at over half
        (shown,) = pool.run([(0, validation.start, (seed, {"grid": chat.grid} if pool.rules.points else {}))])
        try:
            if isinstance(shown, Fault):
                raise UserError(f"the task {cfg.task} cannot start an episode: {shown.message}")
            chat.check_room(chat.encode_prompt(pool.rules.system, first := shown), cfg)
        except UserError as error:
            causes.append(str(error))
        if len(causes) > tries / 2:
            share = f"{len(causes)} of {seed + 1} problems cannot be played: " if len(causes) <= seed else ""
            raise UserError(share + causes[-1])
        if seed == 7 and not causes:
            break
    pool.run([(0, validation.play, ("",))])
    if special := chat.reserved.search(pool.rules.system or ""):
        raise UserError(f"the task asks for {special[0]}, which the model keeps for its template, and never says")
    if cfg.outside_teacher:
        load.check_teacher(cfg, chat, bool(first.pictures))


def warm_start(cfg: Config, out: Path) -> dict[str, Any]:
    """Tune cfg.model, and save it to `out` as a whole model. If there is nothing to tune, its weights are linked."""
    pool, counts = cfg.make_pool(train=True), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        if cfg.model == "nano":
            nano.create(Path(scratch), validation.phrases(pool.rules), cfg.seed, cfg.nano_spread)
        elif cfg.sft_steps and (cfg.demos or pool.rules.has_expert()):
            say(f"a warm start of {cfg.sft_steps} steps comes first; if the model has had one, give --sft-steps 0")
        dtype = str(wide(compute_dtype(cfg))).removeprefix("torch.")  # there is no clip to fill
        tuning = dataclasses.replace(cfg, dtype=dtype, freeze_vision=False)  # nano has yet to learn to see
        policy = load.trainable(scratch if cfg.model == "nano" else cfg.model, tuning)
        policy.batches_pictures = True  # no old log-probs are compared, so rounding may vary
        set_processor_options(policy.chat, cfg.processor_option)
        check_task(pool, policy.chat, cfg)

        chat = policy.chat
        rows = user_demos(pool.rules, chat, cfg) if cfg.demos else demonstrations(pool, chat, cfg, counts)
        summary = fit(policy, rows, cfg, place_to_save(policy, cfg, out))
        account_for(counts)
        if cfg.sft_steps and not summary["steps"]:
            say(f"the task {cfg.task} has no demonstrations, so the warm start is skipped")

        with runs.output(cfg, out, training=bool(counts), demonstrations=bool(cfg.demos)) as folder:
            if summary["steps"] or cfg.model == "nano" or weights.Checkpoint(cfg.model).lora is not None:
                policy.write_whole(folder)
            elif folder:
                weights.link(policy.base, folder)
            if folder and cfg.processor_option:
                (folder / "preprocessor_config.json").unlink(missing_ok=True)
                chat.processor.save_pretrained(folder)
    for saved in out.resolve().parent.glob(f".{glob.escape(out.name)}.warm-start-*"):
        shutil.rmtree(saved, ignore_errors=True)
    return {"out": str(out), **summary, "demonstrations": dict(counts)}


def main(flags: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("sft", flags, parallel.GPU)
    folders.check_new(cfg.out)
    problems.announce(cfg.make_env(train=True), cfg, trains=True, evaluates=False)
    return warm_start(cfg, Path(cfg.out))


if __name__ == "__main__":
    parallel.launch("sft", main)
