"""Measurements of an update that change nothing: how much of it is rounding, and how much is the teacher's.

Each runs the agent on a sample of about 64 rows. `terms` gives the parts of the loss for a pass over some of them.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from gtr_turbo import parallel
from gtr_turbo.config import Config
from gtr_turbo.policy import Policy
from gtr_turbo.records import Row, mean
from gtr_turbo.score import ForwardPass, Sampling, micro_batches

Terms = Callable[[ForwardPass], dict[str, Tensor]]
NUDGE = 1e-7  # a hundredth of one optimiser step at the paper's rate


def sample_passes(agent: Policy, rows: list[Row], cfg: Config) -> Iterator[ForwardPass]:
    for batch, factor in micro_batches(rows[:: max(1, len(rows) // 64)], cfg.token_budget):
        with torch.no_grad():
            scores = ForwardPass(agent, batch, Sampling.of(cfg))
        if factor:  # a rank with no rows left runs another's, since all must take part in a pass
            yield scores


@torch.no_grad()
def rounding_clip_fraction(agent: Policy, rows: list[Row], terms: Terms, cfg: Config) -> float:
    """The share of ratios that leave the clip when the agent moves by next to nothing."""
    with nudged(agent.trainable().values()):
        outside = [x for scores in sample_passes(agent, rows, cfg) for x in terms(scores)["clip_fraction"].tolist()]
    return mean(parallel.all_gather(outside))


def share_of_gradient(agent: Policy, rows: list[Row], terms: Terms, cfg: Config) -> float:
    """The teacher's share under --placement loss, by the gradients of the two losses at the last hidden states."""
    squares = torch.zeros(2, device=parallel.DEVICE)
    for scores in sample_passes(agent, rows, cfg):
        scores.hidden.requires_grad_()
        parts = terms(scores)
        for i, loss in enumerate([cfg.beta * parts["thought_kl"], parts["policy_loss"]]):
            squares[i] += torch.autograd.grad(loss.sum(), scores.hidden)[0].float().square().sum()
    return share(*parallel.all_reduce(squares).sqrt().tolist())


def share_of_advantages(guided: list[float], unguided: list[float]) -> float:
    """The teacher's share in the paper's form, by how far K moves the advantages from those of the reward alone."""
    with_k, without = torch.tensor(guided), torch.tensor(unguided)
    return share((with_k - without).norm().item(), without.norm().item())


def share(teachers: float, rewards: float) -> float:
    """Of two norms: 0 if the teacher adds nothing, and one half if it pulls as hard as the reward."""
    return teachers / (teachers + rewards) if teachers > 0 else 0.0


@contextlib.contextmanager
def nudged(params: Iterable[Tensor], size: float = NUDGE) -> Iterator[None]:
    """Move weights at random, and afterwards put them back exactly."""
    tensors = [parallel.local(param.detach()) for param in params]
    originals = [tensor.clone() for tensor in tensors]
    generator = torch.Generator(parallel.DEVICE).manual_seed(0)
    for tensor in tensors:
        tensor.add_(torch.empty_like(tensor).normal_(std=size, generator=generator))
    yield
    for tensor, original in zip(tensors, originals, strict=True):
        tensor.copy_(original)
