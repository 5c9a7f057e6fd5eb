"""Every ratio of docs/performance.md, each side by side on the same model, work and thread.

    python bench/speed.py                     all of them, in about 30 minutes on two idle cores
    python bench/speed.py iteration merge     some of them

The two sides take turns, and each figure is the median of the repeats, with their range.
It needs requirements-dev.txt, which has TRL. `merge` installs mergekit into bench/.peers.
"""

import argparse
import dataclasses
import itertools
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

import torch
import transformers
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import ppo
import rollout
import sft
import train
from envs.common.task import Observation, Span, Step
from envs.points24 import Points24
from gtr_turbo import load, problems, samplers, settings
from gtr_turbo.config import Config, seed_of
from gtr_turbo.diagnostics import perturbed
from gtr_turbo.learner import Learner
from gtr_turbo.policy import Policy, decoder_linears
from gtr_turbo.records import Episode, rows_of
from gtr_turbo.score import score_rollouts
from gtr_turbo.weights import Checkpoint

Figures = Iterator[dict[str, float]]  # one dict for each repeat
SCRATCH = tempfile.TemporaryDirectory()
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def new_folder() -> str:
    return tempfile.mkdtemp(dir=SCRATCH.name)


def configured(model: str, **changes: Any) -> Config:
    given = {"task": "points24", "model": model, "sft_steps": 0, "eval_episodes": 0, "sampler": "transformers"}
    return settings.resolve("sft", given | changes)  # as train.py's, but that no stored run counts


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def play(policy: Policy, cfg: Config) -> list[Episode]:
    pool = cfg.make_pool(train=True)
    with samplers.Transformers(policy, cfg).serving(policy) as sampler:
        return rollout.rollout(sampler, policy.chat, pool, problems.for_training(pool.rules, cfg, 0), cfg)


def iterations(out: str) -> list[dict[str, Any]]:
    """The metrics of a run's iterations, each with its `time`. Saving is left out, as it is for TRL."""
    lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()[1:]]
    return [line | {"time": sum(line["seconds"].values()) - line["seconds"]["save"]} for line in lines]


def seconds_a_turn(out: str) -> float:
    last = iterations(out)[-1]
    return last["time"] / (last["episodes"] * last["turns"])


def trained(cfg: Config) -> str:
    train.train(dataclasses.replace(cfg, out=(out := new_folder())), {})
    return out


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


# The loop


def bench_iteration(nano: str) -> Figures:
    """An iteration of 256 episodes, against the same with one env and micro-batch 1."""
    batched = configured(nano, iterations=1, episodes=256)
    serial = configured(nano, iterations=1, episodes=256, live_episodes=1, token_budget=1)
    while True:
        ours, theirs = seconds_a_turn(trained(batched)), seconds_a_turn(trained(serial))
        yield {"speed-up": theirs / ours, "our ms a turn": 1e3 * ours, "serial ms a turn": 1e3 * theirs}


def bench_update(nano: str) -> Figures:
    """The update's speed, at 6 FLOP a decoder's weight a token, against a 2048 x 2048 fp32 matmul."""
    cfg, square = configured(nano, episodes=128), torch.randn(2048, 2048)
    learner = Learner(agent := load.trainable(nano, cfg), cfg)
    episodes = play(agent, cfg)
    score_rollouts(agent, learner.value_head, episodes, cfg)
    weights = sum(p.numel() for p in agent.net.get_decoder().layers.parameters())
    unshared, computed = cfg.epochs * sum(len(row.ids) for row in rows_of(episodes)), []
    agent.net.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    while True:
        computed.clear()
        seconds = timed(ppo.update, learner, episodes, [], cfg)[0]
        peak = 2 * 2048**3 / min(timed(torch.mm, square, square)[0] for _ in range(5))
        a_token = 6 * weights / seconds / peak
        fractions = {"fraction of matmul": a_token * sum(computed), "counting shared tokens too": a_token * unshared}
        yield fractions | {"seconds": seconds, "matmul GFLOP/s": peak / 1e9}


def bench_guidance(nano: str) -> Figures:
    """A guided iteration of 128 episodes and 4 epochs, merge included, against the same without guidance."""
    forms = [{"placement": "advantage"}, {"placement": "loss"}, {"guidance": "none"}]
    runs = [configured(nano, iterations=1, episodes=128, epochs=4, **form) for form in forms]
    while True:
        paper, loss, plain = (seconds_a_turn(trained(cfg)) for cfg in runs)
        yield {"KL in the advantage": paper / plain, "KL in the loss": loss / plain}


def bench_ranks(nano: str) -> Figures:
    """Two ranks on 512 episodes, against two independent runs of 256 at once, in their second iteration."""
    flags = ["train.py", "--task", "points24", "--model", nano, "--sampler", "transformers"]
    flags += ["--sft-steps", "0", "--eval-episodes", "0", "--iterations", "2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    while True:
        together, *apart = (new_folder() for _ in range(3))
        peak_mb(start(*torchrun, *flags, "--episodes", 512, "--out", together))
        for process in [start(sys.executable, *flags, "--episodes", 256, "--out", out) for out in apart]:
            peak_mb(process)
        joint = sum(1 / seconds_a_turn(out) for out in apart)
        yield {"fraction of their speed": 1 / seconds_a_turn(together) / joint}


# Against TRL. tests/test_grpo.py finds the loss and the gradient of the two equal.


def reward(reply: str) -> float:
    """It differs between any two replies, and is large, so that the two epsilons under the std do not matter."""
    return float(seed_of(reply) % 1000)


class FirstMove(Points24):
    """One turn of Points24, since TRL's plain trainer plays one turn. All of a reply is thought."""

    max_turns = 1

    def parse(self, reply: str) -> tuple[str, Span]:
        return reply, (0, len(reply))

    def judge(self, reply: str) -> dict[str, bool]:
        return {}

    def step(self, action: str | None) -> Step:
        return Observation(""), reward(action or ""), True, False, {"success": False}


def trl_trainer(cfg: Config, banned: list[int], out: str) -> Any:
    """Its `delta` is our dual clip. Where it has a choice, it gets the faster one: no checkpointing, no logging."""
    import datasets
    import peft
    import trl

    env = cfg.make_env(train=True)
    seen = [env.reset(seed=seed)[0] for seed in range(cfg.iterations * cfg.episodes // cfg.group_size)]
    prompts = [{"prompt": [{"role": "user", "content": one.text}], "image": one.pictures[0]} for one in seen]
    net = transformers.AutoModelForImageTextToText.from_pretrained(cfg.model)
    language = {*net.get_decoder().parameters(), *net.get_output_embeddings().parameters()}
    for param in net.parameters():
        param.requires_grad_(param in language)
    lora = None
    if cfg.lora_rank:
        lora = peft.LoraConfig(r=cfg.lora_rank, lora_alpha=2 * cfg.lora_rank, target_modules=list(decoder_linears(net)))
    options = trl.GRPOConfig(
        out, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", save_strategy="no",
        logging_strategy="no", disable_tqdm=True, max_steps=cfg.iterations * cfg.minibatches,
        per_device_train_batch_size=cfg.episodes // cfg.minibatches, steps_per_generation=cfg.minibatches,
        num_generations=cfg.group_size, max_completion_length=cfg.max_new_tokens, temperature=cfg.temperature,
        generation_kwargs={"suppress_tokens": banned}, mask_truncated_completions=True, loss_type="bnpo",
        epsilon=cfg.clip, epsilon_high=cfg.clip_high, delta=cfg.dual_clip, beta=cfg.reference_weight,
        use_bias_correction_kl=False, learning_rate=cfg.lr, max_grad_norm=cfg.grad_clip,
    )  # fmt: skip

    def rewards(completions: list, **_: Any) -> list[float]:
        return [reward(messages[0]["content"]) for messages in completions]

    return trl.GRPOTrainer(net, rewards, options, datasets.Dataset.from_list(prompts), peft_config=lora)


def against_trl(model: str, **sizes: Any) -> Figures:
    cfg = configured(model, task=f"{__file__}:FirstMove", algo="grpo", lr=1e-6, **sizes)
    banned = load.frozen(model, cfg).chat.banned
    while True:
        lines = iterations(trained(cfg))
        ours = statistics.mean(line["time"] for line in lines)
        trainer = trl_trainer(cfg, banned, new_folder())
        trainer.log = lambda *_: None
        theirs = timed(trainer.train)[0] / cfg.iterations
        yield {
            "speed-up": theirs / ours,
            "our seconds": ours,
            "TRL's seconds": theirs,
            "our tokens a reply": statistics.mean(line["reply_tokens"] for line in lines),
            "TRL's tokens a reply": statistics.mean(trainer._metrics["train"]["completions/mean_length"]),
        }


def smolvlm() -> str:
    """SmolVLM, set to read a picture as one tile."""
    given = {"task": "points24", "model": SMOLVLM, "sft_steps": 0, "processor_option": {"do_image_splitting": "false"}}
    return sft.main(given | {"out": new_folder()})["out"]


def bench_grpo(nano: str) -> Figures:
    """A GRPO step of nano on 32 pictures x 8 replies in two minibatches, against TRL's. Each side takes four."""
    return against_trl(nano, episodes=256, iterations=4)


def bench_smolvlm(nano: str) -> Figures:
    """A GRPO step of SmolVLM-256M with LoRA, on one picture x 8 replies of 16 tokens, against TRL's."""
    return against_trl(smolvlm(), episodes=8, iterations=1, minibatches=1, max_new_tokens=16)


# Precision


class SumInFp32(TorchDispatchMode):
    """Multiply 16-bit matrices in fp32 and round the result, as a GPU does. A CPU's own fp16 is very slow."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            return op(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)
        return op(*args, **kwargs or {})


def bench_rounding(nano: str) -> Figures:
    """The fraction of SmolLM2-135M's 32 replies that rounding alone puts outside the 7B recipe's clip."""
    given = {"task": f"{__file__}:FirstMove", "task_option": {"text": "true"}, "episodes": 32, "max_new_tokens": 48}
    for seed in itertools.count():
        cfg, outside = configured(SMOLLM, seed=seed, guidance="none", **given), {}
        episodes = play(load.frozen(SMOLLM, cfg), cfg)
        for dtype in ("float16", "bfloat16"):
            cfg.dtype = dtype
            learner = Learner(agent := load.trainable(SMOLLM, cfg), cfg)
            with perturbed(agent.trainable().values(), std=1e-4), SumInFp32():  # about ten steps
                score_rollouts(agent, learner.value_head, episodes, cfg)
                outside[dtype] = ppo.advantages(learner, episodes, cfg)["rounding_clip_fraction"]
        yield outside


# The merge


def bench_merge(nano: str) -> Figures:
    """merge.py on ten fp32 checkpoints of 50M weights, against mergekit's ties. Both are timed as whole commands."""
    peers = ROOT / "bench" / ".peers"
    if not (peers / "bin" / "mergekit-yaml").exists():
        subprocess.run([sys.executable, "-m", "uv", "venv", "--quiet", peers], check=True)
        install = ["pip", "install", "--quiet", "--python", str(peers), "mergekit==0.1.5", "torch==2.13.0"]
        subprocess.run([sys.executable, "-m", "uv", *install], check=True)

    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 8}
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=16384)).requires_grad_(False)
    base, *checkpoints = (new_folder() for _ in range(11))
    for folder in (base, *checkpoints):
        net.save_pretrained(folder)
        for param in net.parameters():
            param += 1e-3 * torch.randn_like(param)
    models = [{"model": folder, "parameters": {"weight": 1, "density": 0.8}} for folder in checkpoints]
    recipe = Path(new_folder(), "ties.yaml")
    recipe.write_text(yaml.dump({"merge_method": "ties", "base_model": base, "models": models, "dtype": "float32"}))

    while True:
        ours, theirs = new_folder(), new_folder()
        command = [sys.executable, "merge.py", "--base", base, "--checkpoints", *checkpoints, "--out", ours]
        seconds, mb = timed(peak_mb, start(*command))
        peer_seconds, peer_mb = timed(
            peak_mb, start(peers / "bin/mergekit-yaml", recipe, theirs, "--no-copy-tokenizer")
        )
        a, b = Checkpoint(ours), Checkpoint(theirs)
        differing = sum(int(((a[name] - b[name]).abs() > 1e-6).sum()) for name in a.files)
        times = {"speed-up": peer_seconds / seconds, "our seconds": seconds, "mergekit's seconds": peer_seconds}
        yield times | {"our MB": mb, "mergekit's MB": peer_mb, "entries that differ": differing}


def main() -> None:
    benches = {name.removeprefix("bench_"): work for name, work in globals().items() if name.startswith("bench_")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(benches))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--nano", default=str(ROOT / "runs/bench/nano"), help="it is warm-started here if absent")
    args = parser.parse_args()
    if unknown := set(args.names) - set(benches):
        parser.error(f"unknown comparison {unknown.pop()}")
    if not Path(args.nano).exists():
        sft.main({"task": "points24", "model": "nano", "sft_steps": 800, "out": args.nano})

    for name in args.names or benches:
        torch.manual_seed(0)
        figures = benches[name](args.nano)
        repeats = [next(figures) for _ in range(args.repeats)]
        print(f"{name}: {benches[name].__doc__}")
        for key in repeats[0]:
            values = [repeat[key] for repeat in repeats]
            spread = f"({min(values):.2f} to {max(values):.2f})"
            print(f"    {key:26}{statistics.median(values):9.2f}   {spread}", flush=True)


if __name__ == "__main__":
    main()
