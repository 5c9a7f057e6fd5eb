"""The scorer: the log-probs of replies under any policy, be it agent, teacher or reference, in micro-batches.

It computes logits at reply positions only, a chunk at a time: 152,064 logits a token are what runs a GPU out of memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gtr_turbo import parallel
from gtr_turbo.config import Config
from gtr_turbo.console import progress, say
from gtr_turbo.parallel import DEVICE
from gtr_turbo.policy import Policy, check_range
from gtr_turbo.prefixes import Tree
from gtr_turbo.records import Episode, Row, mean, rows_of, turns_of

BANNED = -1e9  # a banned id's logit. It is finite, so that p log p is 0 and not NaN
CHUNK_LOGITS = 2**26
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
    """Turn hidden states [tokens, width] into log-probs [tokens, vocab], exactly as the samplers do.

    `seen` is [tokens, vocab], and marks the ids under the repetition penalty. The steps come in vLLM's order.
    """
    logits = policy.logits(hidden).index_fill(-1, policy.banned, BANNED)
    if logits.requires_grad and logits.is_cpu:
        # At a low temperature, many gradients here are denormal floats, which slow a CPU's matmul some 40 times.
        logits.register_hook(lambda grad: nn.functional.hardshrink(grad, 1e-30))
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


def floats(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float32, device=DEVICE)


def first_seen(rows: list[Row], vocab: int) -> Tensor:
    """[rows, vocab]: where each id first occurs in each row."""
    first = np.full((len(rows), vocab), np.iinfo(np.int32).max, dtype=np.int32)
    for i, row in enumerate(rows):
        ids, at = np.unique(row.ids, return_index=True)
        first[i, ids] = at
    return torch.from_numpy(first).to(DEVICE)


def in_chunks(compute: Callable[[slice], Tensor], tokens: int, vocab: int) -> Tensor:
    """Call compute(part) on slices of the tokens whose logits fit in memory, and join the results.

    Where there are several, their logits are not kept for backward, which computes each slice's again.
    """
    size = max(1, CHUNK_LOGITS // vocab)
    parts = [slice(start, start + size) for start in range(0, max(1, tokens), size)]
    again = len(parts) > 1 and torch.is_grad_enabled()
    return torch.cat([checkpoint(compute, part, use_reentrant=False) if again else compute(part) for part in parts])


def forward(policy: Policy, rows: list[Row], ids: Tensor) -> tuple[Tensor, Tensor]:
    """Run a policy over rows, whose padded ids are [rows, length], sharing their prefixes where that pays.

    Returns the hidden states that it computed, [states, width], and each token's index into them, [rows, length].
    """
    positions = policy.positions(rows, ids.shape[1])
    if policy.shares_prefixes and (tree := Tree(rows, policy.chat)).saves:
        ids, positions = ids[None, tree.row, tree.at], positions[..., tree.row, tree.at].unsqueeze(-2)  # [1, nodes]
        hidden = policy.hidden(ids, positions, tree.pictures(), use_cache=False, **tree.inputs())  # [1, nodes, width]
        return hidden[0], torch.from_numpy(tree.node).to(DEVICE)

    pictures = [picture for row in rows for picture in row.pictures]
    hidden = policy.hidden(ids, positions, pictures, use_cache=False)  # [rows, length, width]
    return hidden.flatten(0, 1), torch.arange(ids.numel(), device=DEVICE).view_as(ids)


class ForwardPass:
    """One forward pass of a policy over some rows, and what can be read from it.

    `tokens` in a shape counts the reply tokens of all the rows, laid end to end: row by row, and turn by turn.
    """

    def __init__(self, policy: Policy, rows: list[Row], sampling: Sampling) -> None:
        self.policy, self.sampling, self.turns = policy, sampling, turns_of(rows)

        # Where each reply token is.
        spans = np.array([(i, t.start, t.tokens, *t.thought) for i, row in enumerate(rows) for t in row.turns])
        self.lengths: list[int] = spans[:, 2].tolist()
        row, start, count, thought_start, thought_end = torch.from_numpy(spans).to(DEVICE).T  # each [turns]
        self.first = count.cumsum(0) - count  # [turns]: each turn's first token
        self.turn = torch.repeat_interleave(count)  # [tokens]: each token's turn
        offset = torch.arange(len(self.turn), device=DEVICE) - self.first[self.turn]  # [tokens]: its place in the reply
        self.row = row[self.turn]  # [tokens]: its row
        self.at = start[self.turn] + offset  # [tokens]: its place in that row
        self.in_thought = (thought_start[self.turn] <= offset) & (offset < thought_end[self.turn])  # [tokens]

        # The pass. Padding is on the right, where causal attention never sees it.
        length = max(len(row.ids) for row in rows)
        padded = np.array([row.ids + [policy.chat.stop] * (length - len(row.ids)) for row in rows])
        ids = torch.from_numpy(padded).to(DEVICE)  # [rows, length]
        self.ids = ids[self.row, self.at]  # [tokens]
        hidden, index = forward(policy, rows, ids)
        self.hidden = hidden.index_select(0, index[self.row, self.at - 1])  # [tokens, width]: what predicts each token
        self.first_seen = first_seen(rows, policy.chat.vocab) if sampling.repetition_penalty != 1 else None

    def logprobs(self) -> Tensor:
        """[tokens]: the log-prob of each reply token, under this policy."""
        return self.reduce(self.pick)

    def old_logprobs(self) -> Tensor:
        """[tokens]: the same under the agent that played, as `score_rollouts` stored them."""
        return floats(logprob for turn in self.turns for logprob in turn.logprobs)

    def against(self, other: "ForwardPass", divergence: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[tokens]: divergence(our distribution, another policy's), each given as log-probs [part, vocab]."""
        return self.reduce(lambda log_probs, part: divergence(log_probs, other.log_softmax(part)))

    def by_turn(self, per_token: Tensor) -> Tensor:
        """Sum over each turn's tokens: [tokens] -> [turns]."""
        return per_token.new_zeros(len(self.turns)).index_add(0, self.turn, per_token)

    def mean_by_turn(self, per_token: Tensor, counted: Tensor) -> Tensor:
        """Average over the tokens of each turn that `counted` marks, or 0 if it has none: [tokens] -> [turns]."""
        return self.by_turn(torch.where(counted, per_token, 0)) / self.by_turn(counted.long()).clamp(min=1)

    def split(self, per_token: Tensor) -> list[list[float]]:
        """Cut [tokens] into a list for each turn."""
        return [part.tolist() for part in per_token.cpu().split(self.lengths)]

    def log_softmax(self, part: slice) -> Tensor:
        """[part, vocab]: the whole distribution at a slice of the tokens."""
        seen = None if self.first_seen is None else self.first_seen[self.row[part]] < self.at[part, None]
        return log_softmax(self.policy, self.hidden[part], self.sampling, seen)

    def reduce(self, summary: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Boil each token's distribution down by summary(log_probs, part), a slice of the tokens at a time."""
        return in_chunks(lambda part: summary(self.log_softmax(part), part), len(self.ids), self.policy.chat.vocab)

    def pick(self, log_probs: Tensor, part: slice) -> Tensor:
        """[part, vocab] -> [part]: the log-probs of the tokens that were sampled."""
        return log_probs.gather(-1, self.ids[part, None])[:, 0]

    def pick_with_entropy(self, log_probs: Tensor, part: slice) -> Tensor:
        """[part, vocab] -> [part, 2]: those log-probs, and the entropies."""
        return torch.stack([self.pick(log_probs, part), -(log_probs.exp() * log_probs).sum(-1)], dim=1)


def micro_batches(rows: list[Row], budget: int, policy: Policy | None = None) -> list[tuple[list[Row], float]]:
    """Cut rows into micro-batches of at most `budget` tokens, and return this rank's, each with a factor for its loss.

    If the policy that will run them can share prefixes, rows that begin alike stay together.
    The ranks' gradients are averaged, so a factor of WORLD turns that mean into a sum. All ranks must run the same
    number of passes, so one that has no rows left repeats another's, with a factor of zero.
    """
    if rows and policy and policy.shares_prefixes and (tree := Tree(rows, policy.chat)).saves:
        rows, share = [rows[i] for i in tree.order], parallel.contiguous_shard
    else:  # rows of similar length need little padding
        rows, share = sorted(rows, key=lambda row: -len(row.ids)), parallel.shard

    batches = []
    while rows:
        fit = rows_that_fit(rows, budget) * parallel.WORLD  # over all ranks
        passes = math.ceil(len(rows) / fit)
        size = math.ceil(len(rows) / passes / parallel.WORLD) * parallel.WORLD  # even sizes, and no tiny last one
        mine = list(share(rows[:size]))
        batches.append((mine, float(parallel.WORLD)) if mine else (rows[:1], 0.0))
        rows = rows[size:]
    return batches


def rows_that_fit(rows: list[Row], budget: int) -> int:
    """How many of the first rows each rank can take, if all are padded to the longest of them. It is at least 1."""
    count = max(1, budget // len(rows[0].ids))
    while count > 1 and count * max(len(row.ids) for row in rows[: count * parallel.WORLD]) > budget:
        count -= 1
    return count


def all_gather_fields(rows: list[Row], batches: list[tuple[list[Row], float]], names: list[str]) -> None:
    """Copy the named fields, which each rank has written on the turns of its micro-batches, to all ranks."""
    if parallel.WORLD == 1:
        return
    turns = turns_of(rows)
    number = {id(turn): i for i, turn in enumerate(turns)}
    mine = turns_of(row for batch, factor in batches if factor for row in batch)
    written = [(number[id(turn)], {name: getattr(turn, name) for name in names}) for turn in mine]
    for i, fields in parallel.all_gather(written):
        vars(turns[i]).update(fields)


@torch.no_grad()
def score_rollouts(agent: Policy, value_head: nn.Module | None, episodes: list[Episode], cfg: Config) -> float:
    """Run the agent over its own episodes, and write the old log-probs, the entropy and the value on each turn.

    The sampler has log-probs too, but in 16 bits their noise over a reply can exceed PPO's clip. They serve only as
    a check: this returns the largest gap between the two on any token.
    """
    rows = rows_of(episodes)
    if value_head:  # GAE also needs the value of the observation at which a turn limit cut an episode off
        rows += [episode.last for episode in episodes if episode.last]
    batches = micro_batches(rows, cfg.token_budget, agent)
    for batch, _ in progress("score", batches):
        scores = ForwardPass(agent, batch, Sampling.of(cfg))
        logprobs, entropies = scores.reduce(scores.pick_with_entropy).T  # each [tokens]
        for turn, own, entropy in zip(scores.turns, scores.split(logprobs), scores.split(entropies), strict=True):
            turn.logprobs, turn.entropy = own, mean(entropy)
        if value_head:
            values = value_head(scores.hidden[scores.first].float())  # [turns]
            for turn, value in zip(scores.turns, values.tolist(), strict=True):
                turn.value = value
    all_gather_fields(rows, batches, ["logprobs", "entropy", "value"])

    turns = turns_of(rows_of(episodes))
    check_range((logprob for turn in turns for logprob in turn.logprobs), agent.dtype)
    return max((abs(a - b) for t in turns for a, b in zip(t.logprobs, t.sampled, strict=True)), default=0.0)


def warn_if_off_policy(gap: float, agent: Policy) -> None:
    if gap > GAP_LIMIT[agent.dtype]:
        say(f"warning: log-probs differ from the sampler's by up to {gap:.3g}; did --model play these rollouts?")


def cross_entropy(policy: Policy, rows: list[Row], budget: int) -> Iterator[Tensor]:
    """Yield this rank's parts of the mean cross-entropy over the rows' reply tokens, one micro-batch at a time."""
    tokens = sum(turn.tokens for turn in turns_of(rows))
    for batch, factor in micro_batches(rows, budget, policy):
        yield -factor * ForwardPass(policy, batch, Sampling()).logprobs().sum() / tokens
