"""The one scorer, for agent, teacher, reference and warm start, and the micro-batches that it works on.

It computes logits at reply positions only, a chunk at a time: 152,064 logits a token are what runs a GPU out of memory.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import parallel
import precision
from cli import say
from config import Config
from episodes import Episode, Row, mean, rows_of, turns_of
from model import Policy
from parallel import DEVICE

BANNED = -1e9  # a banned id's logit. It is finite, so that p log p is 0 and not NaN
CHUNK_LOGITS = 2**27
# A larger gap to the sampler on one token is not rounding.
GAP_LIMIT = {torch.float32: 0.01, torch.float16: 1.0, torch.bfloat16: 3.0}


@dataclass(frozen=True)
class Sampling:
    """All that shapes the distribution of a token. The samplers and the scorer take the same one."""

    temperature: float = 1.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = 1

    @staticmethod
    def of(cfg: Config) -> "Sampling":
        return Sampling(cfg.temperature, cfg.repetition_penalty, cfg.max_new_tokens)


def log_softmax(policy: Policy, hidden: Tensor, sampling: Sampling, seen: Tensor | None) -> Tensor:
    """[tokens, width] -> [tokens, vocab]. Bans, the penalty on `seen` ids and temperature come in vLLM's order."""
    logits = policy.logits(hidden).index_fill(-1, policy.banned, BANNED)
    if seen is not None:
        penalty = sampling.repetition_penalty
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    return (logits / (sampling.temperature or 1.0)).log_softmax(-1)


def reverse_kl(agent: Tensor, teacher: Tensor) -> Tensor:
    """KL(agent || teacher) = sum_v p_agent (log p_agent - log p_teacher), from log-probs of shape [tokens, vocab]."""
    return (agent.exp() * (agent - teacher)).sum(-1)


def top_kl(agent: Tensor, teacher: Tensor, k: int) -> Tensor:
    """The reverse KL over the agent's k likeliest ids, with both sides renormalised."""
    agent, ids = agent.topk(min(k, agent.shape[-1]), sorted=False)
    return reverse_kl(agent.log_softmax(-1), teacher.gather(-1, ids).log_softmax(-1))


def first_seen(rows: list[Row], vocab: int) -> Tensor:
    """[rows, vocab]: where each id first occurs in each row."""
    first = np.full((len(rows), vocab), np.iinfo(np.int32).max, dtype=np.int32)
    for i, row in enumerate(rows):
        ids, at = np.unique(row.ids, return_index=True)
        first[i, ids] = at
    return torch.from_numpy(first).to(DEVICE)


def in_chunks(compute: Callable[[slice], Tensor], tokens: int, vocab: int) -> Tensor:
    """Join compute(part) over parts of the tokens whose logits fit in memory. Backward recomputes one at a time."""
    size = max(1, CHUNK_LOGITS // vocab)
    parts = [slice(start, start + size) for start in range(0, max(1, tokens), size)]
    again = len(parts) > 1 and torch.is_grad_enabled()
    return torch.cat([checkpoint(compute, part, use_reentrant=False) if again else compute(part) for part in parts])


class Scores:
    """One forward pass over rows. Its tensors run over all reply tokens: row by row, and turn by turn."""

    def __init__(self, policy: Policy, rows: list[Row], sampling: Sampling) -> None:
        self.policy, self.sampling, self.turns = policy, sampling, turns_of(rows)
        length = max(len(row.ids) for row in rows)  # padding is on the right, where causal attention never sees it
        padded = np.array([row.ids + [policy.chat.stop] * (length - len(row.ids)) for row in rows])
        ids = torch.from_numpy(padded).to(DEVICE)
        pictures = [picture for row in rows for picture in row.pictures]
        hidden = policy.hidden(ids, policy.positions(rows, length), pictures, use_cache=False)

        spans = np.array([(i, t.start, t.tokens, *t.thought) for i, row in enumerate(rows) for t in row.turns])
        self.lengths: list[int] = spans[:, 2].tolist()
        row, start, count, thought_start, thought_end = torch.from_numpy(spans).to(DEVICE).T
        self.turn = torch.repeat_interleave(count)  # each token's turn
        self.first = count.cumsum(0) - count  # each turn's first token
        offset = torch.arange(len(self.turn), device=DEVICE) - self.first[self.turn]
        self.in_thought = (thought_start[self.turn] <= offset) & (offset < thought_end[self.turn])
        self.row, self.at = row[self.turn], start[self.turn] + offset
        self.ids = ids[self.row, self.at]
        self.hidden = hidden.flatten(0, 1).index_select(0, self.row * length + self.at - 1)  # what predicts them
        self.first_seen = first_seen(rows, policy.chat.vocab) if sampling.repetition_penalty != 1 else None

    def log_softmax(self, part: slice) -> Tensor:
        seen = None if self.first_seen is None else self.first_seen[self.row[part]] < self.at[part, None]
        return log_softmax(self.policy, self.hidden[part], self.sampling, seen)

    def reduce(self, summary: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Apply summary(log_softmax, part) to each chunk of tokens."""
        return in_chunks(lambda part: summary(self.log_softmax(part), part), len(self.ids), self.policy.chat.vocab)

    def pick(self, log_probs: Tensor, part: slice) -> Tensor:
        return log_probs.gather(-1, self.ids[part, None])[:, 0]

    def pick_with_entropy(self, log_probs: Tensor, part: slice) -> Tensor:
        return torch.stack([self.pick(log_probs, part), -(log_probs.exp() * log_probs).sum(-1)], dim=1)

    def against(self, other: "Scores", divergence: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """divergence(our log-softmax, another policy's) at each token. Neither side's logits are ever whole."""
        return self.reduce(lambda log_probs, part: divergence(log_probs, other.log_softmax(part)))

    def logprobs(self) -> Tensor:
        return self.reduce(self.pick)

    def old_logprobs(self) -> Tensor:
        """Those that `review` stored."""
        return torch.tensor([logprob for turn in self.turns for logprob in turn.logprobs], device=DEVICE)

    def field(self, name: str) -> Tensor:
        """A number from each turn's record."""
        return torch.tensor([getattr(turn, name) for turn in self.turns], dtype=torch.float32, device=DEVICE)

    def by_turn(self, per_token: Tensor) -> Tensor:
        """Sum over each turn's tokens."""
        return per_token.new_zeros(len(self.turns)).index_add(0, self.turn, per_token)

    def split(self, per_token: Tensor) -> list[list[float]]:
        return [part.tolist() for part in per_token.cpu().split(self.lengths)]

    def record(self, **fields: list) -> None:
        """Set fields of the turns, from a value for each."""
        for name, values in fields.items():
            for turn, value in zip(self.turns, values, strict=True):
                setattr(turn, name, value)


def micro_batches(rows: list[Row], budget: int) -> list[tuple[list[Row], float]]:
    """This rank's micro-batches of similar length, each with the weight that makes the ranks' mean gradient a sum.

    All ranks get the same number of them. One that would be empty repeats a row, with weight zero.
    """
    rows, batches = sorted(rows, key=lambda row: -len(row.ids)), []
    while rows:
        fit = max(1, budget // len(rows[0].ids)) * parallel.WORLD
        size = math.ceil(len(rows) / math.ceil(len(rows) / fit) / parallel.WORLD) * parallel.WORLD  # no tiny last one
        mine = list(parallel.share(rows[:size]))
        batches.append((mine, float(parallel.WORLD)) if mine else (rows[:1], 0.0))
        rows = rows[size:]
    return batches


def publish(rows: list[Row], batches: list[tuple[list[Row], float]], *names: str) -> None:
    """Copy these fields of the turns in this rank's micro-batches to all ranks."""
    turns = turns_of(rows)
    number = {id(turn): i for i, turn in enumerate(turns)}
    mine = turns_of(row for batch, weight in batches if weight for row in batch)
    for i, fields in parallel.gather([(number[id(t)], {name: getattr(t, name) for name in names}) for t in mine]):
        vars(turns[i]).update(fields)


@torch.no_grad()
def review(agent: Policy, value_head: nn.Module | None, episodes: list[Episode], cfg: Config) -> float:
    """The one pass before an update: old log-probs, entropies and values. Returns the largest gap to the sampler.

    The sampler's log-probs never stand in for these: in 16 bits, their noise over a reply can exceed PPO's clip.
    """
    rows = rows_of(episodes) + [episode.last for episode in episodes if episode.last and value_head]
    batches = micro_batches(rows, cfg.token_budget)
    for batch, _ in parallel.progress("score", batches):
        scores = Scores(agent, batch, Sampling.of(cfg))
        logprobs, entropies = scores.reduce(scores.pick_with_entropy).T
        scores.record(logprobs=scores.split(logprobs), entropy=list(map(mean, scores.split(entropies))))
        if value_head:
            scores.record(value=value_head(scores.hidden[scores.first].float()).tolist())
    publish(rows, batches, "logprobs", "entropy", "value")
    turns = turns_of(rows_of(episodes))
    precision.check_range((logprob for turn in turns for logprob in turn.logprobs), agent.dtype)
    return max((abs(a - b) for t in turns for a, b in zip(t.logprobs, t.sampled, strict=True)), default=0.0)


def warn_if_off_policy(gap: float, agent: Policy) -> None:
    if gap > GAP_LIMIT[agent.dtype]:
        say(f"warning: log-probs differ from the sampler's by up to {gap:.3g}; did --model play these rollouts?")


def cross_entropy(policy: Policy, rows: list[Row], budget: int) -> Iterator[Tensor]:
    """This rank's parts of the mean cross-entropy over all the rows' reply tokens, one micro-batch at a time."""
    tokens = sum(turn.tokens for turn in turns_of(rows))
    for batch, weight in micro_batches(rows, budget):
        yield -weight * Scores(policy, batch, Sampling()).logprobs().sum() / tokens
