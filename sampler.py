"""The samplers: vLLM in this process, one engine a rank, and batched transformers where vLLM cannot start.

    with sampler.serving(policy):
        replies = sampler.generate(prompts, seeds, sampling)

`serving` is the only way in, so a sampler can never run stale weights.
"""

import contextlib
import importlib.metadata
import importlib.util
import itertools
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

import cli
import model
from config import Config
from envs import UserError
from episodes import Row
from model import Policy
from parallel import DEVICE, GPU
from score import BANNED, Sampling, first_seen, log_softmax

Reply = tuple[list[int], list[float]]  # sampled ids, and their log-probs
CACHE_FACTOR = 8  # generating keeps no activations, so its batches hold this many token budgets


class Transformers:
    name = "transformers"

    def __init__(self, agent: Policy, cfg: Config) -> None:
        self.budget = cfg.token_budget
        self.replica = model.load_frozen(agent.base, cfg) if agent.sharded else None  # ranks sample out of step

    @contextlib.contextmanager
    def serving(self, policy: Policy) -> Iterator[None]:
        self.policy, self.version = policy, policy.version
        if self.replica and policy.sharded:
            for name, tensor in policy.dense():
                self.replica.net.get_parameter(name).copy_(tensor)
            self.replica.features.clear()
            self.policy = self.replica
        yield
        del self.policy

    def generate(self, prompts: list[Row], seeds: list[int], sampling: Sampling) -> list[Reply]:
        order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i].ids))
        replies: dict[int, Reply] = {}
        while order:
            size = max(1, CACHE_FACTOR * self.budget // (len(prompts[order[0]].ids) + sampling.max_new_tokens))
            batch, order = order[:size], order[size:]
            replies.update(
                zip(batch, self.decode([prompts[i] for i in batch], [seeds[i] for i in batch], sampling), strict=True)
            )
        return [replies[i] for i in range(len(prompts))]

    @torch.no_grad()
    def decode(self, prompts: list[Row], seeds: list[int], sampling: Sampling) -> list[Reply]:
        """One batch, padded on the left. Each row draws from its own seed, so the others do not affect its reply."""
        policy, limit = self.policy, sampling.max_new_tokens
        length = max(len(row.ids) for row in prompts)
        padding = torch.tensor([length - len(row.ids) for row in prompts])
        ids = torch.tensor([[policy.chat.stop] * (length - len(row.ids)) + row.ids for row in prompts], device=DEVICE)
        columns = torch.arange(length + limit) - padding[:, None]
        positions = policy.positions(prompts, length + limit)
        positions = positions.gather(-1, columns.clamp(min=0).expand_as(positions)).to(DEVICE)
        mask = (columns >= 0).to(DEVICE) if padding.any() else None
        draws = torch.from_numpy(1 - np.stack([np.random.default_rng(seed).random(limit) for seed in seeds])).to(DEVICE)
        seen = first_seen(prompts, policy.chat.vocab) < length if sampling.repetition_penalty != 1 else None

        tokens = torch.full((len(prompts), limit), policy.chat.stop, device=DEVICE)
        logprobs = torch.zeros(len(prompts), limit, device=DEVICE)
        live = torch.arange(len(prompts), device=DEVICE)  # the rows still in the batch
        done = torch.zeros(len(prompts), dtype=torch.bool, device=DEVICE)
        cache, pictures = DynamicCache(config=policy.net.config), [p for row in prompts for p in row.pictures]
        for step in range(limit):
            end = length + step
            hidden = policy.hidden(
                ids, positions[..., live, end - ids.shape[1] : end], pictures, past_key_values=cache, use_cache=True,
                attention_mask=None if mask is None else mask[live, :end],
            )  # fmt: skip
            logp = log_softmax(policy, hidden[:, -1], sampling, None if seen is None else seen[live])
            if sampling.temperature:
                cumulative = logp.exp().cumsum(-1, dtype=torch.float64)
                ids = torch.searchsorted(cumulative, draws[live, step, None] * cumulative[:, -1:]).clamp(
                    max=logp.shape[1] - 1
                )
            else:
                ids = logp.argmax(-1, keepdim=True)
            tokens[live, step], logprobs[live, step], pictures = ids[:, 0], logp.gather(-1, ids)[:, 0], []
            if seen is not None:
                seen[live, ids[:, 0]] = True
            done |= ids[:, 0] == policy.chat.stop
            if (finished := int(done.sum())) == len(live):
                break
            if finished > len(live) // 8:  # dropping rows copies the cache, so it waits for a few
                keep = (~done).nonzero()[:, 0]
                cache.batch_select_indices(keep)
                live, ids, done = live[keep], ids[keep], done[keep]
        ends = [row.index(policy.chat.stop) + 1 if policy.chat.stop in row else limit for row in tokens.tolist()]
        return [(a[:end], b[:end]) for a, b, end in zip(tokens.tolist(), logprobs.tolist(), ends, strict=True)]


class VLLM:
    name = "vllm"
    adapter_ids = itertools.count(1)  # vLLM caches adapters by name and id, so neither is ever used twice

    def __init__(self, agent: Policy, cfg: Config) -> None:
        from vllm import LLM

        if "RANK" not in os.environ:  # without torchrun, be a world of one
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = str(free.getsockname()[1])
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        self.agent, self.chat = agent, agent.chat
        options: dict[str, Any] = {"enforce_eager": True, "kv_cache_memory_bytes": 2**31}
        options["enable_chunked_prefill"] = False  # on a CPU, a seeded request crashes if its prompt is split
        if GPU:
            options = {"enable_sleep_mode": True, "gpu_memory_utilization": cfg.vllm_memory}
        if agent.lora:
            options |= {"enable_lora": True, "max_lora_rank": max(8, 1 << (agent.lora.r - 1).bit_length())}
        if agent.chat.sees:
            options["limit_mm_per_prompt"] = {"image": 64, "video": 0}
        with agent.offloaded():
            self.llm = LLM(
                str(agent.base), dtype=str(agent.dtype).removeprefix("torch."), max_model_len=cfg.context,  # type: ignore[arg-type]
                distributed_executor_backend="external_launcher", seed=0, trust_remote_code=cfg.trust_remote_code,
                generation_config="vllm", logprobs_mode="processed_logprobs", enable_prefix_caching=cfg.prefix_caching,
                max_num_seqs=256, disable_log_stats=True, **options,
            )  # fmt: skip
            self.sleep()

    def sleep(self) -> None:
        if GPU:
            self.llm.sleep(level=1)

    @contextlib.contextmanager
    def serving(self, policy: Policy) -> Iterator[None]:
        """Wake, load the policy, forget all that older weights computed; and afterwards sleep again."""
        from vllm.lora.request import LoRARequest

        with self.agent.offloaded(), policy.offloaded(), tempfile.TemporaryDirectory() as folder:
            if GPU:
                self.llm.wake_up()
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": policy.dense()})
            self.llm.reset_prefix_cache()
            self.llm.reset_mm_cache()
            self.llm.llm_engine.reset_encoder_cache()
            self.version, self.adapter = policy.version, None
            if policy.lora:  # served apart from its base, since folding it into bf16 would round it away
                policy.save_adapter(Path(folder))
                number = next(self.adapter_ids)
                self.adapter = LoRARequest(f"adapter-{number}", number, folder)
            yield
            del self.adapter
            self.sleep()

    def generate(self, prompts: list[Row], seeds: list[int], sampling: Sampling) -> list[Reply]:
        from vllm import SamplingParams

        requests: list[Any] = [{"prompt_token_ids": self.chat.collapsed(row)} for row in prompts]
        for request, row in zip(requests, prompts, strict=True):
            if row.pictures:
                request["multi_modal_data"] = {"image": [picture.image for picture in row.pictures]}
                request["multi_modal_uuids"] = {"image": [picture.key for picture in row.pictures]}
        params = [
            SamplingParams(
                temperature=sampling.temperature, repetition_penalty=sampling.repetition_penalty, top_p=1.0, top_k=0,
                min_p=0.0, max_tokens=sampling.max_new_tokens, seed=seed, logprobs=0, detokenize=False, ignore_eos=True,
                stop_token_ids=[self.chat.stop], logit_bias=dict.fromkeys(self.chat.banned, BANNED),
            )
            for seed in seeds
        ]  # fmt: skip
        replies = []
        for row, result in zip(
            prompts, self.llm.generate(requests, params, lora_request=self.adapter, use_tqdm=False), strict=True
        ):
            if result.prompt_token_ids != row.ids:
                raise UserError(
                    "vLLM and transformers expand this model's pictures differently; use --sampler transformers"
                )
            ids, logprobs = list(result.outputs[0].token_ids), result.outputs[0].logprobs or []
            replies.append((ids, [step[token].logprob for token, step in zip(ids, logprobs, strict=True)]))
        return replies


Sampler = Transformers | VLLM


def can_share(agent: Policy, other: Policy) -> bool:
    """Whether an engine built for the agent can take another policy's weights: the configs must match."""
    beside_the_point = r'.*"(dtype|torch_dtype|use_cache|_name_or_path|transformers_version)".*'
    ours, theirs = (re.sub(beside_the_point, "", p.chat.config.to_json_string()).split() for p in (agent, other))
    return ours == theirs and (not other.lora or (bool(agent.lora) and other.lora.r <= agent.lora.r))


def why_no_vllm() -> str:
    """Why vLLM cannot start on this machine; empty if it can."""
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    if not GPU and not ("+cpu" in importlib.metadata.version("vllm") or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"):
        return "there is no GPU, and the installed vLLM is not a CPU build"
    return ""


def choose(cfg: Config) -> type[Sampler]:
    """Decide on a sampler, and say which. Asking for vLLM never falls back."""
    obstacle = "" if cfg.sampler == "transformers" else why_no_vllm()
    if obstacle and cfg.sampler == "vllm":
        raise UserError(f"--sampler vllm cannot start: {obstacle}")
    if obstacle or cfg.sampler == "transformers":
        cli.say("sampler: transformers" + (f" ({obstacle})" if obstacle else ""))
        return Transformers
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for name, value in {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_NO_USAGE_STATS": "1",
    }.items():
        os.environ.setdefault(name, value)
    cli.say("sampler: vllm")
    return VLLM
