"""The samplers: vLLM in this process, one engine a rank, and batched transformers where vLLM cannot start.

    with sampler.serving(policy) as serving:
        replies = serving.generate(prompts, seeds, sampling)

`serving` is the only way in, so a sampler can never run stale weights.
"""

import contextlib
import gc
import importlib.metadata
import importlib.util
import itertools
import json
import math
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from envs import UserError
from gtr_turbo import load, prefixes, weights
from gtr_turbo.config import Config
from gtr_turbo.console import say
from gtr_turbo.decoding import Batch, Past, Reply, decode
from gtr_turbo.parallel import GPU, free_memory
from gtr_turbo.policy import VLLM_EXTRA, Policy, check_range
from gtr_turbo.records import Row
from gtr_turbo.score import Sampling

CACHE_FACTOR = 8  # generating keeps no activations, so its batches hold this many token budgets


class Transformers:
    """Samples with the trainer's own model, a batch at a time."""

    name = "transformers"
    error = 0.0  # it serves every policy as it is

    def __init__(self, agent: Policy, cfg: Config) -> None:
        self.budget = cfg.token_budget
        self.replica = load.frozen(agent.base, cfg) if agent.sharded else None  # ranks sample out of step

    @contextlib.contextmanager
    def serving(self, policy: Policy) -> Iterator["Sampler"]:
        self.policy, self.version = policy, policy.version
        self.pasts: dict[tuple, Past] = {}
        if self.replica and policy.sharded:
            for name, tensor in policy.dense():
                self.replica.net.get_parameter(name).copy_(tensor)
            self.replica.features.clear()
            self.policy = self.replica
        yield self
        del self.policy, self.pasts

    def close(self) -> None:
        self.replica = None

    def generate(self, prompts: list[Row], seeds: list[int], sampling: Sampling) -> list[Reply]:
        """Sample one reply to each prompt, in batches of similar length.

        The keys and values of conversations are kept until the next call, as far as they fit in half the free memory.
        """
        pasts = [self.pasts.get(read_in_last_turn(row), []) for row in prompts]
        self.pasts, room = {}, free_memory() // 2 if prefixes.can_share(self.policy.net) else 0
        order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i].ids))
        replies: dict[int, Reply] = {}
        while order:
            size = max(1, CACHE_FACTOR * self.budget // (len(prompts[order[0]].ids) + sampling.max_new_tokens))
            some, order = order[:size], order[size:]
            batch = Batch(self.policy, [prompts[i] for i in some], [pasts[i] for i in some], sampling.max_new_tokens)
            keeping = [bool(row.turns) and room > 0 for row in batch.prompts]  # only a conversation has earlier turns
            for i, (reply, past) in zip(some, decode(batch, [seeds[i] for i in some], sampling, keeping), strict=True):
                replies[i], pasts[i] = reply, []
                if past:
                    self.pasts[(*prompts[i].ids, *reply[0][:-1], *prompts[i].pictures)] = past
                    room -= sum(part.nbytes for part in past)
        return [replies[i] for i in range(len(prompts))]


def read_in_last_turn(prompt: Row) -> tuple:
    """The ids and pictures that the model had read when it sampled the last token of the reply before this prompt."""
    if not prompt.turns:
        return ()
    return (*prompt.ids[: prompt.turns[-1].end - 1], *prompt.pictures[: prompt.turns[-1].pictures])


class VLLM:
    """Samples with a vLLM engine, which holds its own copy of the weights."""

    name = "vllm"
    adapter_ids = itertools.count(1)  # vLLM caches adapters by name and id, so neither is ever used twice

    def __init__(self, agent: Policy, cfg: Config) -> None:
        from vllm import LLM

        if "RANK" not in os.environ:  # without torchrun, be a world of one
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = str(free.getsockname()[1])
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        self.agent, self.chat, self.cfg = agent, agent.chat, cfg
        self.holds_base = True  # whether the engine's weights are those of the agent's base
        options: dict[str, Any] = {"enforce_eager": True, "kv_cache_memory_bytes": 2**31}
        options["enable_chunked_prefill"] = False  # on a CPU, a seeded request crashes if its prompt is split
        if GPU:
            say("starting vLLM; the first time on a machine, it compiles for some minutes")
            options = {"enable_sleep_mode": True, "gpu_memory_utilization": cfg.vllm_memory}
        if agent.lora:
            self.rank = max(8, 1 << (agent.lora.r - 1).bit_length())  # vLLM takes powers of two
            options |= {"enable_lora": True, "max_lora_rank": self.rank}
        if agent.chat.sees:
            options["limit_mm_per_prompt"] = {"image": 64, "video": 0}
        with agent.offloaded():
            self.llm = LLM(
                str(agent.base), dtype=str(agent.dtype).removeprefix("torch."), max_model_len=self.chat.context,  # type: ignore[arg-type]
                distributed_executor_backend="external_launcher", seed=0, trust_remote_code=cfg.trust_remote_code,
                generation_config="vllm", logprobs_mode="processed_logprobs", enable_prefix_caching=cfg.prefix_caching,
                max_num_seqs=256, disable_log_stats=True, **options,
            )  # fmt: skip
            self.llm.apply_model(self.ban)
            self.sleep()

    def ban(self, net: Any) -> None:
        """Make the engine's model ban the ids that the scorer does. A request's own `logit_bias` takes only 1,024."""
        compute_logits, banned = net.compute_logits, self.agent.banned.clone()

        def with_ban(*args: Any, **options: Any) -> Tensor:
            logits = compute_logits(*args, **options).index_fill_(-1, banned, -math.inf)  # [tokens, padded vocab]
            logits[..., self.chat.vocab :] = -math.inf
            return logits

        net.compute_logits = with_ban

    def sleep(self) -> None:
        if GPU:
            self.llm.sleep(level=1)  # the weights wait on the host, and the KV cache is dropped

    def wake(self) -> None:
        if GPU:
            self.llm.wake_up()

    def close(self) -> None:
        """Shut the engine down, and the process group with it. One that is destroyed while asleep crashes."""
        self.agent.offload()  # for good: the command is about to end
        self.wake()
        self.llm.llm_engine.engine_core.shutdown()
        gc.freeze()  # vLLM has just undone parallel.launch's

    def serving(self, policy: Policy) -> contextlib.AbstractContextManager["Sampler"]:
        """A teacher that this engine cannot hold is sampled with transformers."""
        if policy is self.agent or can_share(self.agent, policy):
            return self.loaded_with(policy)
        return Transformers(policy, self.cfg).serving(policy)

    @contextlib.contextmanager
    def loaded_with(self, policy: Policy) -> Iterator["Sampler"]:
        """Wake, load the policy, forget all that older weights computed; and afterwards sleep again.

        Small deltas would round away if added to a 16-bit base, so they are served apart from it, as an adapter.
        """
        from vllm.lora.request import LoRARequest

        folded = policy.dtype == torch.float32 and bool(policy.deltas())  # in fp32 their sum loses nothing
        on_base = shares_base(self.agent, policy) and not folded
        with tempfile.TemporaryDirectory() as folder:
            self.version, self.adapter, self.error = policy.version, None, 0.0
            self.stops = policy.chat.stops
            if policy.lora:
                policy.save_adapter(Path(folder))
            elif on_base and policy.deltas():  # a merged teacher
                self.error = save_low_rank(policy.deltas(), self.rank, Path(folder))
            if os.listdir(folder):
                number = next(self.adapter_ids)
                self.adapter = LoRARequest(f"adapter-{number}", number, folder)
            with self.room_to_wake(policy):
                self.wake()
                if not (on_base and self.holds_base):
                    self.reload(self.agent if on_base else policy)
                self.holds_base = on_base
                self.llm.reset_prefix_cache()
                yield self
                del self.adapter
                self.sleep()

    @contextlib.contextmanager
    def room_to_wake(self, policy: Policy) -> Iterator[None]:
        """Move the trainer's models to the host for the block, unless the engine's share of the GPU is free anyway."""
        if GPU:
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            if free > (self.cfg.vllm_memory + VLLM_EXTRA) * total:
                yield
                return
        with self.agent.offloaded(), policy.offloaded():
            yield

    def reload(self, policy: Policy) -> None:
        """Replace the engine's weights, and forget the pictures that it has encoded."""
        tensors = policy.dense(repeat_tied=True)  # the engine may keep a tied output head as a copy of its own
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        self.llm.reset_mm_cache()
        self.llm.llm_engine.reset_encoder_cache()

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
                stop_token_ids=self.stops,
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
            check_range(replies[-1][1], self.agent.dtype)
        return replies


Sampler = Transformers | VLLM


def low_rank(delta: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The LoRA factors B [out, rank] and A [rank, in] whose product is about the closest to a dense delta [out, in]."""
    torch.manual_seed(0)  # the method is randomised, and all ranks must serve the same teacher
    u, singular, v = torch.svd_lowrank(delta.float(), q=min(rank, *delta.shape), niter=4)
    root, missing = singular.sqrt(), rank - len(singular)  # a narrow layer has fewer directions than the rank
    b, a = F.pad(u * root, (0, missing)), F.pad(v * root, (0, missing)).T
    return b.contiguous(), a.contiguous()


def save_low_rank(deltas: dict[str, torch.Tensor], rank: int, folder: Path) -> float:
    """Write dense deltas as the closest LoRA adapter of a rank. Returns what that loses, as a share of their norm."""
    factors, lost, whole = {}, 0.0, 0.0
    for name, delta in deltas.items():
        b, a = low_rank(delta, rank)
        factors[f"base_model.model.{name}.lora_A.weight"] = a.cpu()
        factors[f"base_model.model.{name}.lora_B.weight"] = b.cpu()
        lost += (delta - b @ a).square().sum().item()
        whole += delta.float().square().sum().item()
    weights.write(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(deltas)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return math.sqrt(lost / whole) if whole else 0.0


def shares_base(agent: Policy, other: Policy) -> bool:
    """Whether a policy stands on a LoRA agent's frozen weights, as the agent and its frozen copy do."""
    return bool(agent.lora) and other.head.weight is agent.head.weight


def what_vllm_loses(policy: Policy) -> str:
    """The part of a policy that an engine of its own would not serve, if any."""
    if policy.deltas():
        return "vLLM would round this model's fp32 weights to 16 bits, unless it is given --dtype float32"
    return "vLLM ignores this adapter's layers on the vision tower" if policy.adapts_vision else ""


def can_share(agent: Policy, other: Policy) -> bool:
    """Whether an engine built for the agent can take another policy: the configs must match, and no delta be lost."""
    if what_vllm_loses(other) and not shares_base(agent, other):
        return False
    beside_the_point = r'.*"(dtype|torch_dtype|use_cache|_name_or_path|transformers_version)".*'
    ours, theirs = (re.sub(beside_the_point, "", p.chat.config.to_json_string()).split() for p in (agent, other))
    return ours == theirs and (not other.lora or (bool(agent.lora) and other.lora.r <= agent.lora.r))


def why_no_vllm(fp32_adapter: bool = False) -> str:
    """Why vLLM cannot start on this machine; empty if it can."""
    if GPU and fp32_adapter:
        return "on a GPU, vLLM runs adapters in 16 bits only, and --dtype is float32"
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    if not GPU and not ("+cpu" in importlib.metadata.version("vllm") or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"):
        return "there is no GPU, and the installed vLLM is not a CPU build"
    return ""


def choose(cfg: Config, lora: bool = False, loses: str = "") -> type[Sampler]:
    """Decide on a sampler, and say which. Asking for vLLM never falls back."""
    obstacle = "" if cfg.sampler == "transformers" else why_no_vllm(lora and cfg.dtype == "float32") or loses
    if obstacle and cfg.sampler == "vllm":
        raise UserError(f"--sampler vllm cannot start: {obstacle}")
    if obstacle or cfg.sampler == "transformers":
        say("sampler: transformers" + (f" ({obstacle})" if obstacle else ""))
        return Transformers
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for name, value in {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_NO_USAGE_STATS": "1",
    }.items():
        os.environ.setdefault(name, value)
    say("sampler: vllm")
    return VLLM


def for_policy(policy: Policy, cfg: Config) -> Sampler:
    """Start a sampler that serves a policy from a folder just as it is."""
    return choose(cfg, bool(policy.lora), what_vllm_loses(policy))(policy, cfg)
