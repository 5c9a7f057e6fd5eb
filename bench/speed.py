"""Each speed comparison, side by side on the same model, work and threads, as ratios with their spread.

    python bench/speed.py                  all of them, in about an hour on two cores
    python bench/speed.py rollout merge    some of them

The two sides take turns, and every process has one thread. The first use warm-starts nano into runs/bench/base, and
`merge` installs mergekit into bench/.peers.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import peer
import psutil
import sharing
import torch
import transformers
import yaml
from PIL import Image, ImageChops

import merge
import ppo
import rollout
import sft
import train
from envs import Observation, Task
from envs.common.pool import Pool
from gtr_turbo import config, experiments, load, problems, samplers, settings
from gtr_turbo.learner import Learner
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, rows_of
from gtr_turbo.score import score_rollouts
from gtr_turbo.weights import Checkpoint

Figures = Iterator[dict[str, float]]  # one dict for each repeat


def configured(base: str, **changes: Any) -> config.Config:
    given = {"task": "points24", "model": base, "sft_steps": 0, "eval_episodes": 0, "sampler": "transformers"}
    return settings.resolve("sft", given | changes)  # as train.py's, but that no stored run counts


def play(policy: Policy, cfg: config.Config) -> list[Episode]:
    pool = cfg.make_pool(train=True)
    with samplers.Transformers(policy, cfg).serving(policy) as sampler:
        return rollout.rollout(sampler, policy.chat, pool, problems.for_training(pool.rules, cfg, 0), cfg)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def start(*words: object) -> subprocess.Popen:
    """Start a command under a small parent that prints its peak memory, which a child of ours would inherit."""
    parent = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    parent += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    command = [sys.executable, "-c", parent, *map(str, words)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def peak_mb(process: subprocess.Popen) -> float:
    out, err = process.communicate()
    if process.returncode:
        sys.exit(err)
    return float(out.splitlines()[-1])


def start_training(base: str, out: str, episodes: int, iterations: int, ranks: int = 1) -> subprocess.Popen:
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}"] if ranks > 1 else []
    flags = f"--task points24 --sft-steps 0 --eval-episodes 0 --sampler transformers --episodes {episodes}".split()
    return start(
        sys.executable, *launcher, "train.py", *flags, "--iterations", iterations, "--model", base, "--out", out
    )


def last_iteration(out: str) -> tuple[float, float]:
    """Its seconds and its turns."""
    line = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])
    return sum(line["seconds"].values()), line["episodes"] * line["turns"]


def seconds_a_turn(base: str, **changes: Any) -> float:
    with tempfile.TemporaryDirectory() as out:
        train.train(configured(base, out=out, iterations=1, **changes))
        seconds, turns = last_iteration(out)
    return seconds / turns


class Talk(Task):
    """A conversation of a fixed number of turns, whose replies the benchmark cuts off."""

    conversation = True

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        return Observation(f"Hello, {seed}."), {}

    def step(self, action: str | None) -> tuple[Observation, float, bool, bool, dict]:
        return Observation("Say some more."), 0.0, False, False, {"success": False}


def bench_turns(base: str) -> Figures:
    """Eight conversations of 40 turns, against eight of 4. A turn is 16 tokens of prompt and 8 of reply."""
    cfg = configured(base, episodes=8, max_new_tokens=8)
    policy, pool = load.frozen(base, cfg), Pool(f"{__file__}:Talk", {}, cfg.env_timeout)

    def talk(turns: int) -> None:
        with samplers.Transformers(policy, cfg).serving(policy) as sampler:
            rollout.rollout(sampler, policy.chat, pool, problems.for_training(pool.rules, cfg, 0), cfg, turns)

    talk(4)
    while True:
        short, long = (timed(talk, turns)[0] for turns in (4, 40))
        yield {"times as long": long / short, "seconds for 40 turns": long}


def bench_rollout(base: str) -> Figures:
    """256 episodes, against `generate` on one turn at a time. That side plays the first 16; both are timed a turn."""
    cfg = configured(base, episodes=256)
    policy, net = load.frozen(base, cfg), transformers.AutoModelForImageTextToText.from_pretrained(base)
    processor = policy.chat.processor

    def one_at_a_time(seeds: list[int]) -> int:
        env, turns = cfg.make_env(train=True), 0
        for seed in seeds:
            observation, done = env.reset(seed=seed)[0], False
            while not done:
                content = [
                    {"type": "image", "image": observation.pictures[0]},
                    {"type": "text", "text": observation.text},
                ]
                inputs = processor.apply_chat_template(
                    [{"role": "user", "content": content}],
                    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
                )  # fmt: skip
                ids = net.generate(
                    **inputs, do_sample=True, temperature=cfg.temperature, max_new_tokens=cfg.max_new_tokens
                )
                reply = processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
                observation, _, terminated, truncated, _ = env.step(env.parse(reply)[0])
                done, turns = terminated or truncated, turns + 1
        return turns

    while True:
        policy.features.clear()
        ours, episodes = timed(play, policy, cfg)
        theirs, turns = timed(one_at_a_time, [episode.seed for episode in episodes[:16]])
        ours, theirs = ours / len(rows_of(episodes)), theirs / turns
        yield {"speed-up": theirs / ours, "our ms a turn": 1e3 * ours, "generate's ms a turn": 1e3 * theirs}


def bench_iteration(base: str) -> Figures:
    """A KL iteration of 256 episodes, against one env and micro-batch 1. That side plays 24; both are timed a turn."""
    while True:
        ours = seconds_a_turn(base, episodes=256)
        serial = seconds_a_turn(base, episodes=24, live_episodes=1, token_budget=1)
        yield {"speed-up": serial / ours, "our ms a turn": 1e3 * ours, "serial ms a turn": 1e3 * serial}


def bench_guidance(base: str) -> Figures:
    """A guided iteration of 128 episodes and 4 epochs, merge included, against the same without guidance."""
    forms = [{"placement": "advantage", "beta": 10.0}, {"placement": "loss"}, {"guidance": "none"}]
    while True:
        paper, loss, plain = (seconds_a_turn(base, episodes=128, epochs=4, **form) for form in forms)
        yield {"the paper's form": paper / plain, "the loss form": loss / plain}


def bench_update(base: str) -> Figures:
    """The update's rate, at 6 FLOP a weight a token, against a 2048 x 2048 fp32 matmul."""
    cfg, square = configured(base, episodes=128), torch.randn(2048, 2048)
    learner = Learner(agent := load.trainable(base, cfg), cfg)
    episodes = play(agent, cfg)
    score_rollouts(agent, learner.value_head, episodes, cfg)
    layers = sum(p.numel() for p in agent.net.get_decoder().layers.parameters())
    flop = 6 * layers * sum(len(row.ids) for row in rows_of(episodes)) * cfg.epochs
    while True:
        ours = flop / timed(ppo.update, learner, episodes, [], cfg)[0]
        peak = 2 * 2048**3 / min(timed(torch.mm, square, square)[0] for _ in range(5))
        yield {"share of matmul": ours / peak, "update GFLOP/s": ours / 1e9, "matmul GFLOP/s": peak / 1e9}


def llama() -> Any:
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=16384)).requires_grad_(False)


def bench_merge(base: str) -> Figures:
    """merge.py on ten fp32 checkpoints of 50M weights, against mergekit's ties. Both are timed as whole commands."""
    peers = ROOT / "bench" / ".peers"
    if not (peers / "bin" / "mergekit-yaml").exists():
        subprocess.run([sys.executable, "-m", "uv", "venv", "--quiet", peers], check=True)
        install = ["pip", "install", "--quiet", "--python", str(peers), "mergekit==0.1.5", "torch==2.13.0"]
        subprocess.run([sys.executable, "-m", "uv", *install], check=True)
    with tempfile.TemporaryDirectory() as folder:
        net, paths = llama(), [f"{folder}/{i}" for i in range(11)]
        for path in paths:
            net.save_pretrained(path)
            for param in net.parameters():
                param += 1e-3 * torch.randn_like(param)
        models = [{"model": path, "parameters": {"weight": 1, "density": 0.8}} for path in paths[1:]]
        recipe = {"merge_method": "ties", "base_model": paths[0], "models": models, "dtype": "float32"}
        Path(folder, "ties.yaml").write_text(yaml.dump(recipe))
        while True:
            with tempfile.TemporaryDirectory() as out:
                ours = [sys.executable, "merge.py", "--base", paths[0], "--checkpoints"]
                theirs = [peers / "bin" / "mergekit-yaml", f"{folder}/ties.yaml", f"{out}/peer", "--no-copy-tokenizer"]
                one = peak_mb(start(*ours, paths[1], "--out", f"{out}/one"))
                seconds, ten = timed(peak_mb, start(*ours, *paths[1:], "--out", f"{out}/ten"))
                peer_seconds, peer_mb = timed(peak_mb, start(*theirs))
                a, b = (Checkpoint(f"{out}/{name}") for name in ("ten", "peer"))
                differing = sum(int(((a[name] - b[name]).abs() > 1e-6).sum()) for name in a.files)
            times = {"speed-up": peer_seconds / seconds, "our seconds": seconds, "mergekit's seconds": peer_seconds}
            memory = {"memory, ten over one": ten / one, "our MB": ten, "mergekit's MB": peer_mb}
            yield times | memory | {"entries that differ": differing}


def bench_history(base: str) -> Figures:
    """The loop's merge under full tuning, on 4M weights: iterations 96 to 100 against 2 to 6."""
    layer, cfg = llama().model.layers[0], config.Config()
    while True:
        base_weights, seconds, memory = dict(layer.named_parameters()), [], []
        sums = {name: merge.Sums(weight, cfg) for name, weight in base_weights.items()}
        for _ in range(100):
            deltas = {name: 1e-3 * torch.randn_like(weight) for name, weight in base_weights.items()}
            begin = time.perf_counter()
            for name, delta in deltas.items():
                sums[name].add(delta, merge.trim_threshold(delta, cfg))
                sums[name].merged().add_(base_weights[name])
            seconds.append(time.perf_counter() - begin)
            memory.append(psutil.Process().memory_info().rss)
        late, early = statistics.median(seconds[-5:]), statistics.median(seconds[1:6])
        yield {"time ratio": late / early, "memory ratio": max(memory[-5:]) / max(memory[1:6])}


def bench_episodes(base: str) -> Figures:
    """An iteration of 1,280 episodes against one of 128, the paper's count, each in a new process."""
    while True:
        seen = []
        for episodes in (128, 1280):
            with tempfile.TemporaryDirectory() as out:
                seen.append((peak_mb(start_training(base, out, episodes, 1)), last_iteration(out)[0]))
        yield {"time ratio": seen[1][1] / seen[0][1], "peak MB at 128": seen[0][0], "peak MB at 1,280": seen[1][0]}


def bench_photos(base: str) -> Figures:
    """The peak memory that each further photo of 4000 x 3000 adds to rollout.py, in which two episodes show it."""
    counts, photo = (16, 80), Image.effect_noise((400, 300), 60).convert("RGB").resize((4000, 3000))
    with tempfile.TemporaryDirectory() as folder:
        problems = [{"prompt": "What is this?", "answer": "noise", "image": f"{i}.jpg"} for i in range(max(counts))]
        Path(folder, "photos.jsonl").write_text("\n".join(map(json.dumps, problems)))
        for i, problem in enumerate(problems):
            ImageChops.offset(photo, 10 * i).save(Path(folder, problem["image"]))
        seen = load.frozen(base, configured(base)).chat.encode_prompt("", Observation("", [photo])).pictures[0].image

        command = [sys.executable, "rollout.py", "--task", "dataset", "--data", f"{folder}/photos.jsonl", "--train"]
        command += ["--model", base, "--sampler", "transformers", "--max-new-tokens", "2", "--group-size", "2"]
        while True:
            with tempfile.TemporaryDirectory() as out:
                few, many = (peak_mb(start(*command, "--episodes", 2 * n, "--out", f"{out}/{n}")) for n in counts)
            a_photo = (many - few) / (counts[1] - counts[0])
            yield {"MB a photo": a_photo, "MB of the picture seen": 4 * seen.width * seen.height / 2**20}


def bench_ranks(base: str) -> Figures:
    """Two ranks on 512 episodes, against two independent runs of 256 at once: turns a second in their 2nd iteration."""
    while True:
        with tempfile.TemporaryDirectory() as out:
            peak_mb(start_training(base, f"{out}/ranks", 512, 2, ranks=2))
            for process in [start_training(base, f"{out}/{name}", 256, 2) for name in "ab"]:
                peak_mb(process)
            ranks, a, b = (
                turns / seconds for seconds, turns in (last_iteration(f"{out}/{n}") for n in ("ranks", "a", "b"))
            )
        yield {"share of the joint rate": ranks / (a + b), "turns a second": ranks}


def bench_grpo(base: str) -> Figures:
    """A GRPO step of 32 pictures x 8 replies in two minibatches, against TRL's. Each side plays four steps."""
    task = f"{ROOT}/bench/peer.py:FirstMove"
    cfg = configured(base, task=task, algo="grpo", episodes=256, iterations=4, lr=1e-6)
    while True:
        with tempfile.TemporaryDirectory() as out:
            train.train(dataclasses.replace(cfg, out=f"{out}/ours"))
            lines = experiments.read(Path(out, "ours")).lines[1:]
            ours = 60 * lines[-1]["minutes"] / len(lines)  # saving included
            trainer = peer.trl_trainer(cfg, load.frozen(base, cfg).chat.banned, f"{out}/trl")
            trainer.log = lambda *_: None
            theirs = timed(trainer.train)[0] / cfg.iterations
        times = {"speed-up": theirs / ours, "our seconds": ours, "TRL's seconds": theirs}
        yield times | {
            "our tokens a reply": statistics.mean(line["reply_tokens"] for line in lines),
            "TRL's tokens a reply": statistics.mean(trainer._metrics["train"]["completions/mean_length"]),
        }


def bench_corpus(base: str) -> Figures:
    """Loading and indexing 100,000 generated passages, or products, against 10,000. Imports are left out."""
    rng = np.random.default_rng(0)
    code = "import envs, bm25s, resource as r, sys, time; peak = lambda: r.getrusage(0).ru_maxrss / 1024; "
    code += "before, t = peak(), time.process_time(); envs.make(sys.argv[1], data=sys.argv[2]); "
    code += "open(sys.argv[3], 'w').write(str([time.process_time() - t, peak() - before]))"

    def cost(task: str, count: int) -> list[float]:
        texts = [" ".join(map("w{}".format, words)) for words in (rng.zipf(1.2, (count, 60)) % 10**6).tolist()]
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "items_shuffle.json")
            questions = [{"question": "?", "answer": "!", "context": [[text[:20], [text]]]} for text in texts]
            products = [{"asin": f"B{i}", "name": t[:40], "full_description": t} for i, t in enumerate(texts)]
            data.write_text(json.dumps(questions if task == "search" else products))
            Path(folder, "items_ins.json").write_text(json.dumps({p["asin"]: {"instruction": "?"} for p in products}))
            peak_mb(start(sys.executable, "-c", code, task, data if task == "search" else folder, f"{folder}/cost"))
            return json.loads(Path(folder, "cost").read_text())

    while True:
        figures = {}
        for task in ("search", "webshop"):
            (few_seconds, few_mb), (seconds, mb) = cost(task, 10_000), cost(task, 100_000)
            figures |= {f"{task}: time ratio": seconds / few_seconds, f"{task}: memory ratio": mb / few_mb}
            figures |= {f"{task}: seconds": seconds, f"{task}: MB": mb}
        yield figures


def main() -> None:
    names = globals() | vars(sharing)
    benches = {name.removeprefix("bench_"): work for name, work in names.items() if name.startswith("bench_")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(benches))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default=str(ROOT / "runs/bench/base"), help="nano, warm-started on Points24")
    args = parser.parse_args()
    if unknown := set(args.names) - set(benches):
        parser.error(f"unknown comparison {unknown.pop()}")
    if not Path(args.model).exists():
        sft.warm_start(settings.resolve("sft", {"task": "points24", "model": "nano"}), Path(args.model))
    for name in args.names or benches:
        torch.manual_seed(0)
        figures = benches[name](args.model)
        repeats = [next(figures) for _ in range(args.repeats)]
        print(f"{name}: {benches[name].__doc__}")
        for key in repeats[0]:
            values = [repeat[key] for repeat in repeats]
            print(
                f"    {key:26}{statistics.median(values):9.2f}   ({min(values):.2f} to {max(values):.2f})", flush=True
            )


if __name__ == "__main__":
    main()
