"""Merge checkpoints into a teacher, by TIES or by their weighted mean.

In:   a base model, and checkpoints that were trained from it: model folders or LoRA adapters, oldest first.
Out:  one dense model. It is in fp32, since the deltas of a short run are near bf16's rounding step.

    python merge.py --base runs/points24/base --checkpoints runs/points24/checkpoints/* --out merged

Memory holds a few tensors and one output shard, however many checkpoints there are.
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("merge", __doc__)

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from envs import UserError
from gtr_turbo import folders, holdout, parallel, settings, weights
from gtr_turbo.config import Config
from gtr_turbo.console import progress
from gtr_turbo.weights import Checkpoint, Tensors

BLOCK = 2**16  # entries that the CPU works on at a time, so that the sums' many passes stay in its cache


def ties(deltas: torch.Tensor, weights: torch.Tensor, density: float) -> torch.Tensor:
    """TIES as the paper states it: deltas [checkpoints, entries] and weights [checkpoints] -> [entries].

    A delta is a checkpoint minus the base, and the merged model is the base plus --merge-scale times the result.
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


# That form holds every checkpoint in memory at once. What runs is `Sums`, which takes them one at a time, and which
# the tests hold to the same result.


def trim_threshold(delta: torch.Tensor, cfg: Config) -> float:
    """Find the least magnitude that TIES keeps: that of the max(1, floor(density x size))-th largest entry."""
    dropped = delta.numel() - max(1, int(cfg.density * delta.numel()))
    if cfg.method != "ties" or dropped <= 0:
        return 0.0
    magnitudes = parallel.full_tensor(delta).abs().flatten()
    if parallel.GPU:
        return magnitudes.topk(dropped + 1, largest=False, sorted=False).values.max().item()
    # Floats without a sign are in the same order as their bits, and NumPy selects faster among integers.
    values = magnitudes.numpy().view(np.int32)
    values.partition(dropped)
    return float(values[dropped].view(np.float32))


class Sums:
    """The merge of one tensor, built up one checkpoint at a time.

    Each delta is trimmed by itself, so four running sums are enough: the weighted sums of the positive and of the
    negative entries, and the total weight behind each. Electing the sign can wait until the result is asked for.
    """

    def __init__(self, like: torch.Tensor, cfg: Config) -> None:
        self.parts = [torch.zeros_like(like, dtype=torch.float32, requires_grad=False) for _ in range(4)]
        self.cfg = cfg
        self.decay = 1 - cfg.ema_alpha if cfg.weighting == "ema" else 1.0  # w_i = decay^(k - i)

    def blocks(self, other: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        """Walk through another tensor and the four sums together, a flat block of each at a time."""
        flat = [parallel.local(tensor).view(-1) for tensor in (other, *self.parts)]
        return zip(*(tensor.split(2**30 if parallel.GPU else BLOCK) for tensor in flat), strict=True)

    def add(self, delta: torch.Tensor, threshold: float) -> None:
        """Age the sums, and add the entries of a delta whose magnitude reaches the threshold."""
        least = max(threshold, torch.finfo(torch.float32).tiny)  # a zero has no sign, and no vote
        for d, positive, negative, positive_weight, negative_weight in self.blocks(delta):
            if self.decay != 1:
                torch._foreach_mul_([positive, negative, positive_weight, negative_weight], self.decay)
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
        """The merged delta: the weighted mean of the entries with the sign of sum(w_i d_i). Zero is positive."""
        result = torch.empty_like(self.parts[0])
        for out, positive, negative, positive_weight, negative_weight in self.blocks(result):
            if self.cfg.method == "ties":
                up = positive + negative >= 0
                total, weight = torch.where(up, positive, negative), torch.where(up, positive_weight, negative_weight)
            else:
                total, weight = positive, positive_weight
            torch.div(total, torch.where(weight == 0, 1, weight), out=out)
        return result.mul_(self.cfg.merge_scale)


class Stored:
    """Checkpoints that stay on disk, and are merged a tensor at a time. It serves merge.py, and a run with LoRA.

    A tensor's sums take 16 bytes an entry. Those that fit in `room` bytes are kept, so that the next merge reads
    only the new checkpoints. The others start from the first checkpoint every time.
    """

    def __init__(self, cfg: Config, checkpoints: Iterable[str | Path], room: int = 0) -> None:
        self.cfg, self.room = cfg, room
        self.checkpoints = [Checkpoint(folder) for folder in checkpoints]
        self.thresholds: dict[tuple[int, str], float] = {}  # found once for each checkpoint and tensor
        self.kept: dict[str, tuple[Sums, int]] = {}  # a tensor's sums, and how many checkpoints they hold

    def add(self, folder: Path) -> None:
        self.checkpoints.append(Checkpoint(folder))

    def delta(self, name: str, base: torch.Tensor) -> torch.Tensor:
        """Merge the checkpoints' deltas for one tensor of the base."""
        sums, done = self.kept.get(name) or (Sums(base, self.cfg), 0)
        for i in range(done, len(self.checkpoints)):
            delta = self.checkpoints[i].delta(name, base)
            if delta is None:  # the checkpoint leaves this tensor alone
                delta = torch.zeros_like(base, dtype=torch.float32)
            elif (i, name) not in self.thresholds:
                self.thresholds[i, name] = trim_threshold(delta, self.cfg)
            sums.add(delta, self.thresholds.get((i, name), 0.0))

        needed = 0 if name in self.kept else 16 * base.numel()
        if needed <= self.room:
            self.kept[name] = sums, len(self.checkpoints)
            self.room -= needed
        return sums.merged()

    @property
    def unkept(self) -> float:
        """The share of tensors whose sums found no room, so that each merge reads all their checkpoints."""
        names = {name for _, name in self.thresholds}
        return len(names - self.kept.keys()) / max(1, len(names))

    def apply_to(self, net: torch.nn.Module) -> None:
        """Turn a frozen copy of the base into the teacher, by giving each adapted layer its merged delta."""
        layers: list[Any] = [(name, layer) for name, layer in net.named_modules() if hasattr(layer, "delta")]
        layers.sort(key=lambda pair: pair[1].base_layer.weight.numel())  # so that the ranks get equal work

        # Each rank merges its share of the layers, and sends them to the others.
        for name, layer in parallel.shard(layers):
            base = layer.base_layer.weight
            layer.delta = self.delta(f"{name}.weight", base).to(base.dtype)
        for i, (_, layer) in enumerate(layers):
            if layer.delta is None:
                layer.delta = torch.empty_like(layer.base_layer.weight)
            parallel.broadcast(layer.delta, source=i % parallel.WORLD)


class Running:
    """The checkpoints of a fully tuned run, kept only as sums, whose size does not grow. They are split over ranks."""

    def __init__(self, cfg: Config, base: Tensors, pieces: Callable[[str], list[torch.Tensor]]) -> None:
        """`pieces` gives the entries of each part of a tensor that files store in parts, as they do experts."""
        self.cfg, self.pieces = cfg, pieces
        self.base = {}
        for name, tensor in base:
            self.base[name] = (parallel.to_dtensor(tensor.detach()) if cfg.shard else tensor.detach()).clone()
        self.sums = {name: Sums(tensor, cfg) for name, tensor in self.base.items()}

    def add(self, tensors: Tensors) -> None:
        for name, tensor in tensors:
            delta = parallel.placed_like(tensor.detach(), self.base[name]) - self.base[name]
            if pieces := self.pieces(name):  # each is trimmed by itself, as it is when files are merged
                flat = parallel.full_tensor(delta).flatten()
                for piece in pieces:
                    flat[piece] *= flat[piece].abs() >= trim_threshold(flat[piece], self.cfg)
                self.sums[name].add(parallel.placed_like(flat.view(delta.shape), delta), 0.0)
            else:
                self.sums[name].add(delta, trim_threshold(delta, self.cfg))

    def apply_to(self, net: torch.nn.Module) -> None:
        """Turn a frozen copy of the base into the teacher, by overwriting its weights with the merged ones."""
        for name, sums in self.sums.items():
            param = net.get_parameter(name)
            param.copy_(parallel.placed_like(self.base[name] + sums.merged(), param))

    def state(self) -> dict[str, torch.Tensor]:
        """The tensors that a run saves, and fills in when it goes on."""
        return {f"merge.{name}.{i}": part for name, sums in self.sums.items() for i, part in enumerate(sums.parts)}


def merge(cfg: Config) -> int:
    """Write the merge of cfg.checkpoints to cfg.out. Returns the number of tensors."""
    folders.check_new(cfg.out)
    base = Checkpoint(cfg.base)
    if base.lora is not None:
        raise UserError(f"--base {cfg.base} is an adapter; give the model that it was trained on")
    history = Stored(cfg, cfg.checkpoints)
    newest = history.checkpoints[-1]  # the merge takes its tokenizer and template
    for checkpoint in history.checkpoints:
        checkpoint.check_against(base)
        if newest.vocabulary and not checkpoint.vocabulary.items() <= newest.vocabulary.items():
            raise UserError(f"{checkpoint.folder} has tokens that {newest.folder} lacks, or numbers otherwise")

    # Where an adapter changes the head or the embeddings of a base that ties them, the merge needs both.
    changed = {key.partition(".")[0] for one in history.checkpoints if one.lora for key in one.names}
    untied = base.tied if changed & {"lm_head", "embed_tokens"} else {}
    sources = {name: name for name in base.files}
    sources |= {head: base.names[source] for head, source in untied.items() if head not in base.names}

    def tensors() -> Tensors:
        for name, source in progress("merge", sources.items()):
            tensor = base.finite(source)
            if tensor.is_floating_point():
                tensor = tensor.to(parallel.DEVICE, torch.float32)
                tensor = history.delta(name, tensor).add_(tensor)
            yield name, tensor

    with weights.atomic(cfg.out, new=True) as folder:
        if folder:
            files = weights.own_files(base.folder, newest.folder)
            weights.copy_side_files(files, folder, "float32", **{"tie_word_embeddings": False} if untied else {})
            weights.write_shards(tensors(), folder)
    return len(sources)


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("merge", given)
    tensors = merge(cfg)
    holdout.record(cfg, Path(cfg.out))
    return {"out": cfg.out, "method": cfg.method, "checkpoints": len(cfg.checkpoints), "tensors": tensors}


if __name__ == "__main__":
    parallel.launch("merge", main)
