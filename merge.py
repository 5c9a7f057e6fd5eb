"""Merge checkpoints into a teacher, by TIES or by their weighted mean.

In:   a base model, and checkpoints trained from it, oldest first: model folders or LoRA adapters.
Out:  one dense model. It is in fp32, since a short run's deltas are near bf16's rounding step.

    python merge.py --base runs/points24/base --checkpoints runs/points24/checkpoints/* --out merged

Memory holds a few tensors and one output shard, however many checkpoints there are.
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("merge", __doc__)

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from envs import UserError
from gtr_turbo import folders, parallel, runs, settings, weights
from gtr_turbo.config import Config
from gtr_turbo.weights import Checkpoint

if TYPE_CHECKING:  # merging files needs no transformers, whose import takes seconds
    from gtr_turbo.policy import Policy

BLOCK = 2**16  # entries that a CPU works on at a time, so that the sums' passes stay in its cache


def ties(deltas: torch.Tensor, weights: torch.Tensor, density: float) -> torch.Tensor:
    """TIES as the paper states it: deltas [checkpoints, entries], weights [checkpoints].

    A delta is a checkpoint minus the base. The merged model is base + --merge-scale x the result.
    """
    # 1. Trim each delta to its largest entries.
    keep = max(1, int(density * deltas.shape[1]))
    threshold = deltas.abs().topk(keep).values[:, -1:]  # [checkpoints, 1]
    trimmed = torch.where(deltas.abs() >= threshold, deltas, 0)  # [checkpoints, entries]

    # 2. Elect a sign for each entry: that of the weighted sum.
    sign = torch.where(weights @ trimmed >= 0, 1, -1)  # [entries]

    # 3. Take the weighted mean of the entries that agree with it.
    agrees = (trimmed * sign > 0).to(deltas.dtype)  # [checkpoints, entries]
    total = weights @ agrees  # [entries]
    return weights @ (agrees * trimmed) / torch.where(total > 0, total, 1)


# That form holds every checkpoint in memory at once. What runs is `Sums`, which takes them one at
# a time, and which the tests hold to the same result.


def trim_threshold(delta: torch.Tensor, cfg: Config) -> float:
    """The least magnitude that TIES keeps: the max(1, floor(density x size))-th largest."""
    dropped = delta.numel() - max(1, int(cfg.density * delta.numel()))
    if cfg.method != "ties" or dropped <= 0:
        return 0.0
    magnitudes = parallel.full_tensor(delta).abs().flatten()
    if parallel.GPU:
        return magnitudes.topk(dropped + 1, largest=False, sorted=False).values.max().item()
    # Magnitudes are in the same order as their bits, and NumPy selects faster among integers.
    values = magnitudes.numpy().view(np.int32)
    values.partition(dropped)
    return float(values[dropped].view(np.float32))


class Sums:
    """The merge of one tensor, built up one checkpoint at a time.

    Each delta is trimmed by itself, so four running sums are enough: the weighted sums of the
    positive and of the negative entries, and the weight behind each. The election can wait.
    """

    def __init__(self, like: torch.Tensor, cfg: Config) -> None:
        self.parts = [torch.zeros_like(like, dtype=torch.float32) for _ in range(4)]
        self.cfg = cfg
        self.decay = 1 - cfg.ema_alpha if cfg.weighting == "ema" else 1.0  # w_i = decay^(k - i)

    def blocks(self, other: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        """Walk through another tensor and the four sums together, a flat block of each at a time."""
        flat = [parallel.local(tensor).view(-1) for tensor in (other, *self.parts)]
        size = 2**30 if parallel.GPU else BLOCK
        return zip(*(tensor.split(size) for tensor in flat), strict=True)

    def add(self, delta: torch.Tensor, threshold: float) -> None:
        """Age the sums, and add the entries of a delta whose magnitude reaches the threshold."""
        least = max(threshold, torch.finfo(torch.float32).tiny)  # a zero has no vote
        for d, positive, negative, positive_weight, negative_weight in self.blocks(delta):
            if self.decay != 1:
                for part in (positive, negative, positive_weight, negative_weight):
                    part.mul_(self.decay)
            if self.cfg.method == "ties":
                kept = torch.empty_like(d)  # 1 where an entry survives the trim, and 0 elsewhere
                positive.addcmul_(d, torch.ge(d, least, out=kept))
                positive_weight.add_(kept)
                negative.addcmul_(d, torch.le(d, -least, out=kept))
                negative_weight.add_(kept)
            else:  # the plain mean needs one sum and its weight
                positive.add_(d)
                positive_weight.add_(1)

    def merged(self) -> torch.Tensor:
        """The weighted mean of the entries with the sign of sum(w_i d_i). Zero is positive."""
        result = torch.empty_like(self.parts[0])
        for out, positive, negative, positive_weight, negative_weight in self.blocks(result):
            total, weight = positive, positive_weight
            if self.cfg.method == "ties":
                elected = positive + negative >= 0
                total = torch.where(elected, positive, negative)
                weight = torch.where(elected, positive_weight, negative_weight)
            torch.div(total, torch.where(weight == 0, 1, weight), out=out)
        return result.mul_(self.cfg.merge_scale)


class Checkpoints:
    """Checkpoints that stay on disk, and are merged a tensor at a time.

    A tensor's sums take 16 bytes an entry. Those that fit in `room` bytes are cached, so that the
    next merge reads only the new checkpoints. The others start from the first checkpoint each time.
    """

    def __init__(self, folders: Iterable[str | Path], cfg: Config, room: int = 0) -> None:
        self.cfg, self.room = cfg, room
        self.files = [Checkpoint(folder) for folder in folders]
        self.thresholds: dict[tuple[int, str], float] = {}  # by checkpoint and tensor
        self.cache: dict[str, tuple[Sums, int]] = {}  # sums, and how many checkpoints they hold

    def merged_delta(self, name: str, base: torch.Tensor) -> torch.Tensor:
        sums, done = self.cache.get(name) or (Sums(base, self.cfg), 0)
        for i in range(done, len(self.files)):
            delta = self.files[i].delta(name, base)
            if (i, name) not in self.thresholds:
                self.thresholds[i, name] = trim_threshold(delta, self.cfg)
            sums.add(delta, self.thresholds[i, name])

        needed = 0 if name in self.cache else 16 * base.numel()
        if needed <= self.room:
            self.cache[name] = sums, len(self.files)
            self.room -= needed
        return sums.merged()


class History:
    """A run's checkpoints, and the teacher that they merge into.

    This class keeps none, and so serves a static or an outside teacher. Its subclasses merge.
    """

    def __init__(self, teacher: "Policy", cfg: Config) -> None:
        self.teacher, self.cfg = teacher, cfg

    def add(self, agent: "Policy", checkpoint: Path) -> None:
        """Add the agent as it is now. If it is an adapter, it has been saved as `checkpoint`."""

    def merged(self) -> "Policy":
        """The teacher, on the device, with the merge of all the checkpoints so far."""
        self.teacher.net.to(parallel.DEVICE)
        return self.teacher

    def free(self) -> None:
        """Give back the device memory that `merged` took."""
        if self.cfg.outside_teacher:
            self.teacher.offload()

    def state(self) -> dict[str, torch.Tensor]:
        """The tensors that a run saves, and fills in when it resumes."""
        return {}


class AdapterHistory(History):
    """Under LoRA: adapters are small, so all of them stay on disk."""

    def __init__(self, teacher: "Policy", checkpoints: Checkpoints) -> None:
        super().__init__(teacher, checkpoints.cfg)
        self.checkpoints = checkpoints

    def add(self, agent: "Policy", checkpoint: Path) -> None:
        self.checkpoints.files.append(Checkpoint(checkpoint))
        self.teacher.version = agent.version

    def merged(self) -> "Policy":
        teacher = super().merged()
        layers = list(teacher.delta_layers().items())
        layers.sort(key=lambda pair: pair[1].base_layer.weight.numel())  # ranks get equal work

        # Each rank merges its shard of the layers, and sends them to the others.
        for name, layer in parallel.shard(layers):
            base = layer.base_layer.weight
            layer.delta = self.checkpoints.merged_delta(f"{name}.weight", base).to(base.dtype)
        for i, (_, layer) in enumerate(layers):
            if layer.delta is None:
                layer.delta = torch.empty_like(layer.base_layer.weight)
            parallel.broadcast(layer.delta, source=i % parallel.WORLD)
        return teacher

    def free(self) -> None:
        for layer in self.teacher.delta_layers().values():  # together as large as the model
            layer.delta = None


class FullHistory(History):
    """Under full tuning: only the running sums are kept, sharded over the ranks."""

    def __init__(self, teacher: "Policy", base: dict[str, Any], cfg: Config) -> None:
        super().__init__(teacher, cfg)
        self.base = {}
        for name, param in base.items():
            tensor = parallel.to_dtensor(param.detach()) if cfg.shard else param.detach()
            self.base[name] = tensor.clone()
        self.sums = {name: Sums(tensor, cfg) for name, tensor in self.base.items()}

    def add(self, agent: "Policy", checkpoint: Path) -> None:
        for name, param in agent.trainable().items():
            delta = parallel.placed_like(param.detach(), self.base[name]) - self.base[name]
            if experts := agent.expert_indices(name):  # each is trimmed by itself, as in files
                flat = parallel.full_tensor(delta).flatten()
                for expert in experts:
                    flat[expert] *= flat[expert].abs() >= trim_threshold(flat[expert], self.cfg)
                self.sums[name].add(parallel.placed_like(flat.view(delta.shape), delta), 0.0)
            else:
                self.sums[name].add(delta, trim_threshold(delta, self.cfg))
        self.teacher.version = agent.version

    def merged(self) -> "Policy":
        teacher = super().merged()
        for name, sums in self.sums.items():
            param = teacher.net.get_parameter(name)
            param.copy_(parallel.placed_like(self.base[name] + sums.merged(), param))
        if not self.cfg.freeze_vision:  # the merge has changed the vision tower too
            teacher.features.clear()
        return teacher

    def state(self) -> dict[str, torch.Tensor]:
        return {f"merge.{name}.{i}": part for name, sums in self.sums.items() for i, part in enumerate(sums.parts)}


def start_history(agent: "Policy", teacher: "Policy", saved: list[Path], cfg: Config) -> History:
    """The agent must still have the base's weights. `saved` are a resumed run's checkpoints."""
    if cfg.teacher != "merged":
        return History(teacher, cfg)
    if agent.lora:
        return AdapterHistory(teacher, Checkpoints(saved, cfg, room=agent.spare_memory(cfg)))
    return FullHistory(teacher, agent.trainable(), cfg)


def main(flags: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("merge", flags)
    folders.check_new(cfg.out)
    base = Checkpoint(cfg.base)
    if base.lora is not None:
        raise UserError(f"--base {cfg.base} is an adapter; give the model that it was trained on")
    checkpoints = Checkpoints(cfg.checkpoints, cfg)
    newest = checkpoints.files[-1]  # the merge takes its tokenizer and template
    for checkpoint in checkpoints.files:
        checkpoint.check_against(base)
        if newest.vocabulary and not checkpoint.vocabulary.items() <= newest.vocabulary.items():
            raise UserError(f"{checkpoint.folder} has tokens that {newest.folder} lacks, or numbers otherwise")

    adapted = [name for one in checkpoints.files if one.lora for name in one.names]
    side = weights.own_files(base.folder, newest.folder)
    with runs.output(cfg, cfg.out) as folder:
        count = weights.write_sum(base, checkpoints.merged_delta, adapted, side, folder) if folder else 0
    return {"out": cfg.out, "method": cfg.method, "checkpoints": len(cfg.checkpoints), "tensors": count}


if __name__ == "__main__":
    parallel.launch("merge", main)
