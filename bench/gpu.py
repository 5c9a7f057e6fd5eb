"""The default 7B run with no download, on weights of Qwen2.5-VL-7B's shape. Other flags go to train.py.

    python bench/gpu.py --ranks 8              on GPUs: the preflight, on random weights (50 GB of disk)
    python bench/gpu.py --ranks 8 --dry 80     on any machine: a dry run, for GPUs of 80 GiB

A dry run is rank 0 of the real loop, with torch's meta device as its GPU: tensors have sizes and no
values. It counts the bytes that move and the tokens that are computed, and from SPEEDS, which are
assumed, it estimates the time. The task's expert plays, and vLLM and the passes are stand-ins.
The estimate is on the low side. It leaves out the host's work, reading from disk, the vision tower,
recomputed activations, the diagnostics' passes and the teacher's head.
"""

import argparse
import copy
import gc
import json
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion

from envs.common import validation
from envs.points24 import Points24
from gtr_turbo import cli, nano, parallel, settings, weights
from gtr_turbo.records import Episode, Row, mean, rows_of, turns_of

TEXT = {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}
TEXT |= {"num_attention_heads": 28, "num_key_value_heads": 4}
VISION = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16}
SHAPES = {"7b": (TEXT, VISION), "nano": (nano.TEXT, nano.VISION)}

SPEEDS = {  # of an H100, a second
    "trained tokens": 14_110,  # NeMo's published figure for LoRA at 7B. All others are guesses
    "forward tokens": 2 * 14_110,
    "decoding steps": 60,
    "wakings": 0.5,
    "GPU memory": 2e12,  # this and the rest are bytes
    "host to or from GPU": 10e9,
    "to other GPUs": 200e9,
    "to other ranks, pickled": 0.5e9,
    "to disk": 1e9,
}
START_AND_END = 300  # seconds to load, compile, and write the base and the teacher
CONTEXT_BYTES = 2e9  # CUDA, NCCL and a sleeping vLLM's graphs


def build(shape: str, folder: Path, device: Any) -> None:
    """Its tokenizer has a token for each word of the prompts and replies, about as Qwen's has."""
    text, vision = SHAPES[shape]
    words = re.findall(r" ?[A-Za-z]+| ?[^\w\s]+", " ".join(Points24().phrases()))
    processor = nano.make_processor(sorted(set(words)), fillers=max(0, text.get("vocab_size", 0) - 800))
    shapes = nano.make_config(processor, text, vision)
    del shapes.gtr_turbo_recipe  # it takes the 7B recipe, and not nano's
    shapes.architectures = ["Qwen2_5_VLForConditionalGeneration"]
    with torch.device(device):
        net = transformers.AutoModelForImageTextToText.from_config(shapes, dtype=torch.bfloat16)
    weights.write_shards(revert_weight_conversion(net, net.state_dict()).items(), folder)
    net.config.save_pretrained(folder)
    processor.save_pretrained(folder)


class Machine(TorchDispatchMode):
    """A pretended GPU and its engine. It sees every operation on a tensor, and keeps the counts."""

    def __init__(self, size: float, ranks: int) -> None:
        super().__init__()
        self.size, self.ranks, self.counts = size, ranks, Counter[str]()
        self.storages: Any = weakref.WeakSet()
        self.on_host: Any = weakref.WeakSet()  # those of offloaded models
        self.engine = SimpleNamespace(bytes=0, weights=0, awake=True, level=2)
        self.peaks = Counter[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, from_gpu = op.overloadpacket.__name__, bool(args) and getattr(args[0], "is_meta", False)
        if from_gpu and name == "_local_scalar_dense":
            return True if args[0].dtype == torch.bool else 1.0
        if from_gpu and name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            out = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)  # no page is touched
            out = out.fill_(1) if out.numel() < 10 else out
        else:
            out = op(*args, **kwargs or {})
        if name == "_to_copy" and out.is_meta != from_gpu:
            self.counts["host to or from GPU"] += out.nbytes
        on_gpu = [x for x in tree_leaves((args, out)) if isinstance(x, Tensor) and x.is_meta]
        self.storages.update(x.untyped_storage() for x in on_gpu)
        if not op.is_view and "empty" not in name:
            self.counts["GPU memory"] += sum(x.nbytes for x in on_gpu)
        return out

    def seconds(self) -> float:
        return sum(count / SPEEDS[name] for name, count in self.counts.items())

    def free_and_total(self) -> tuple[float, float]:
        held = sum(x.nbytes() for x in self.storages if x not in self.on_host)
        return self.size - held - CONTEXT_BYTES - self.engine.bytes * self.engine.awake, self.size

    def note_peak(self, stage: str) -> None:
        self.peaks[stage] = max(self.peaks[stage], self.size - self.free_and_total()[0])

    def move(self, net: Any, device: Any) -> None:
        for storage in {x.untyped_storage() for x in [*net.parameters(), *net.buffers()]}:
            if (storage in self.on_host) != (device == "cpu"):
                self.on_host ^= {storage}
                self.counts["host to or from GPU"] += storage.nbytes()

    def write(self, tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
        """A safetensors file of zeros, which takes no room. Outside the run's folder, every rank writes one."""
        header, end = {"__metadata__": metadata}, 0
        for name, x in tensors.items():
            dtype = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[x.dtype]
            header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [end, end := end + x.nbytes]}
        text = json.dumps(header).encode().ljust(2**18)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end)
        self.counts["to disk"] += end * (1 if "run" in path.parts else self.ranks)

    # The collectives, as a ring sends them

    def all_reduce(self, tensor: Tensor) -> None:
        self.counts["to other GPUs"] += 2 * tensor.nbytes * (self.ranks - 1) / self.ranks

    def broadcast(self, tensor: Tensor, source: int) -> None:
        self.counts["to other GPUs"] += tensor.nbytes * (self.ranks - 1) / self.ranks

    def all_gather_object(self, parts: list, mine: list) -> None:
        parts[:] = [mine] + [[]] * (self.ranks - 1)
        self.counts["to other ranks, pickled"] += len(pickle.dumps(mine)) * (self.ranks - 1)

    # vLLM

    def LLM(self, folder: str, gpu_memory_utilization: float, **options: Any) -> Any:
        self.engine.bytes = gpu_memory_utilization * self.size
        return mock.Mock(sleep=self.sleep, wake_up=self.wake_up, collective_rpc=self.collective_rpc)

    def sleep(self, level: int) -> None:
        self.engine.awake, self.engine.level = False, level
        self.counts["host to or from GPU"] += self.engine.weights * (level == 1)

    def wake_up(self) -> None:
        self.engine.awake = True
        self.counts.update({"wakings": 1, "host to or from GPU": self.engine.weights * (self.engine.level == 1)})

    def collective_rpc(self, method: Any, kwargs: Any = None, args: tuple = ()) -> list:
        for _, x in kwargs["weights_iterator"] if kwargs else []:
            self.counts["host to or from GPU" if x.untyped_storage() in self.on_host else "GPU memory"] += x.nbytes
        return [None]


def expert_episodes(chat: Any, cfg: Any) -> list[Episode]:
    """An iteration's episodes, as the solver would play them."""
    task, episodes = Points24(train=True), []
    for seed in range(cfg.episodes):
        rows = []
        for observation, reply in validation.expert_episode(task, seed, {})[0]:
            rows.append(row := chat.encode_prompt(task.system, observation))
            ids, (action, thought) = chat.encode_reply(reply), task.parse(reply)
            row.reply(ids, action=action, thought=chat.span(ids, reply, thought), sampled=[0.0] * len(ids))
            row.turns[0].logprobs = row.turns[0].sampled
        episodes.append(Episode(seed, seed, seed, rows=rows, end="done"))
    return episodes


def dry_run(shape: str, ranks: int, gib: float, scratch: Path, flags: list[str]) -> dict[str, Any]:
    machine, played = Machine(0.99 * gib * 2**30, ranks), []
    parallel.GPU, parallel.DEVICE, parallel.WORLD, parallel.dist = True, torch.device("meta"), ranks, machine
    parallel.any_rank = bool
    sys.modules |= dict.fromkeys(["vllm", "vllm.config", "vllm.lora.request"], mock.Mock(LLM=machine.LLM))
    import train  # only now, since modules keep the device that they find on import
    from gtr_turbo import load, runs, samplers, score

    def tokens_in(policy: Any, rows: list[Row]) -> int:
        tree = score.Tree(rows, policy.chat)
        return len(tree.row) if policy.shares_prefixes and tree.saves else tree.node.size

    def play(sampler: Any, chat: Any, pool: Any, episodes: list[Episode], cfg: Any, cap: int = 0) -> list[Episode]:
        """In evaluation a mistake does not end an episode, so some run to the limit, and half are taken to."""
        played[:] = played or expert_episodes(chat, cfg)
        rows, lengths = rows_of(played), [len(episode.rows) for episode in played]
        longest, turns = (max(lengths), mean(lengths)) if cap else (Points24.max_turns, Points24.max_turns / 2)
        reply, prompt = mean(t.tokens for t in turns_of(rows)), mean(t.start for t in turns_of(rows))
        machine.counts["decoding steps"] += longest * reply
        machine.counts["forward tokens"] += len(episodes) / ranks * (prompt + turns * reply)
        machine.note_peak("rollout")
        parallel.all_gather(list(parallel.shard(played)))
        return copy.deepcopy(played)

    def forward(policy: Any, rows: list[Row], ids: Tensor) -> tuple[Tensor, Tensor]:
        machine.counts["forward tokens"] += tokens_in(policy, rows) * (2 if policy.deltas() else 1)
        machine.note_peak("guidance")
        return torch.zeros(1, policy.head.in_features), torch.zeros_like(ids)

    def backward(learner: Any, rows: list[Row], targets: list[Row], cfg: Any) -> dict[str, float]:
        for batch, _ in score.micro_batches(rows, cfg.token_budget, learner.agent):
            machine.counts["trained tokens"] += tokens_in(learner.agent, batch)
        states = [t.teacher_states for t in turns_of(rows) if t.teacher_states is not None]  # a rank's worth
        machine.counts["host to or from GPU"] += sum(x.nbytes for x in states) * (1 + 1 / cfg.epochs)
        machine.note_peak("update")
        return {"loss": 0.0}

    opened, clock = weights.Checkpoint.from_pretrained, machine.seconds
    weights.Checkpoint.from_pretrained = lambda files, **options: opened(files, **options | {"device_map": "meta"})
    weights.Checkpoint.finite, weights.save_file = weights.Checkpoint.__getitem__, machine.write
    torch.cuda.mem_get_info, torch.cuda.synchronize = machine.free_and_total, lambda: None
    transformers.PreTrainedModel.to, torch.optim.AdamW.step = lambda net, to: machine.move(net, to), lambda _: None
    load.check_logits, samplers.why_no_vllm = lambda _: None, lambda _: ""
    runs.time = SimpleNamespace(perf_counter=clock, monotonic=clock)
    score.DEVICE, score.forward = torch.device("cpu"), forward
    score.ForwardPass.reduce = lambda out, how: torch.zeros(len(out.ids), *[2] * (how != out.pick))
    train.rollout.rollout, train.ppo.backward, train.ppo.advantages = play, backward, lambda *_: {}
    train.score_rollouts = lambda agent, _, *rest: score.score_rollouts(agent, None, *rest)

    given = cli.flags("train", None, ["--task", "points24", "--model", str(scratch), "--out", f"{scratch}/run", *flags])
    with machine:
        build(shape, scratch, "meta")
        cfg = settings.resolve("train", given, gpu=True)
        with runs.claim(cfg, given) as run:
            run.base.mkdir()
            weights.link(scratch, run.base)
            trainer = train.Trainer(run)
            machine.engine.weights = 2 * sum(map(math.prod, weights.Checkpoint(scratch).shapes.values()))
            machine.counts.clear()
            for iteration in range(cfg.iterations + 1):
                trainer.step(iteration)

    seconds = sum((Counter(line["seconds"]) for line in run.metrics), Counter[str]())
    warm_tokens = cfg.sft_steps * cfg.sft_batch * mean(len(row.ids) for row in rows_of(played))
    seconds |= Counter({"sft": warm_tokens / ranks / SPEEDS["trained tokens"], "start and end": START_AND_END})
    moved = {name: machine.counts[name] / cfg.iterations for name in SPEEDS if "to " in name}
    minibatch = rows_of(played[:: cfg.minibatches])
    return {
        "GB an iteration": {name: round(x / 1e9, 2) for name, x in moved.items()},
        "GiB held, without activations": {stage: round(x / 2**30) for stage, x in machine.peaks.items()},
        "layers whose sums are kept": len(trainer.history.checkpoints.cache),
        "times fewer tokens by shared prefixes": sum(len(r.ids) for r in minibatch)
        / tokens_in(trainer.agent, minibatch),
        "estimated minutes": {stage: round(x / 60, 1) for stage, x in [*seconds.items(), ("all", seconds.total())]},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--dry", type=float, metavar="GIB", help="count, for GPUs of this size, and compute nothing")
    args, flags = parser.parse_known_args()
    if args.shape != "nano" and not (parallel.GPU or args.dry):
        parser.error("the 7B shape needs a CUDA GPU; give --dry 80, or --shape nano")
    with tempfile.TemporaryDirectory() as scratch:
        if args.dry:
            print(json.dumps(dry_run(args.shape, args.ranks, args.dry, Path(scratch), flags)))
            sys.exit()
        build(args.shape, model := Path(scratch, "model"), parallel.DEVICE)
        gc.collect()
        torch.cuda.empty_cache()
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={args.ranks}"] * (args.ranks > 1)
        command = ["--task", "points24", "--model", model, "--out", Path(scratch, "run"), "--preflight", *flags]
        sys.exit(subprocess.run([sys.executable, *launcher, ROOT / "train.py", *command]).returncode)
