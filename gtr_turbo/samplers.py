"""The samplers: vLLM in this process, one engine a rank, or else batched transformers.

    with sampler.serving(policy) as serving:
        replies = serving.generate(prompts, seeds, sampling)

`serving` is the only way in, so a sampler can never run stale weights.
"""

import contextlib
import copy
import gc
import importlib.metadata
import importlib.util
import itertools
import math
import os
import re
import socket
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from envs import UserError
from gtr_turbo import load, parallel
from gtr_turbo.cli import say
from gtr_turbo.config import Config
from gtr_turbo.decoding import Batch, Past, Reply, decode
from gtr_turbo.parallel import DEVICE, GPU, free_memory
from gtr_turbo.policy import VLLM_EXTRA, Factors, Policy, check_range
from gtr_turbo.records import Row
from gtr_turbo.score import Sampling, has_plain_attention

CACHE_FACTOR = 8  # generating keeps no activations, so its batches hold this many token budgets
ADAPTER_IDS = itertools.count(1)  # vLLM caches by an adapter's name and id, so none is used twice
VLLM_DEFAULTS = {
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or each rank builds kernels for quantised models
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
}


class Transformers:
    """Samples with the trainer's own model, a batch at a time."""

    name = "transformers"
    error = 0.0  # it serves every policy as it is

    def __init__(self, agent: Policy, cfg: Config) -> None:
        self.budget = cfg.token_budget
        # Ranks sample out of step, so they cannot use a sharded model.
        self.replica = load.frozen(agent.base, cfg) if agent.sharded else None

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

        Conversations' KV caches are kept until the next call, in up to half the free memory.
        """
        pasts = [self.pasts.get(read_in_last_turn(row), []) for row in prompts]
        self.pasts, room = {}, free_memory() // 2 if has_plain_attention(self.policy.net) else 0
        order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i].ids))
        replies: dict[int, Reply] = {}
        limit = sampling.max_new_tokens
        while order:
            size = max(1, CACHE_FACTOR * self.budget // (len(prompts[order[0]].ids) + limit))
            some, order = order[:size], order[size:]
            batch = Batch(self.policy, [prompts[i] for i in some], [pasts[i] for i in some], limit)
            keeping = [bool(row.turns) and room > 0 for row in batch.prompts]  # conversations
            decoded = decode(batch, [seeds[i] for i in some], sampling, keeping)
            for i, (reply, past) in zip(some, decoded, strict=True):
                replies[i], pasts[i] = reply, []
                if past:
                    self.pasts[(*prompts[i].ids, *reply[0][:-1], *prompts[i].pictures)] = past
                    room -= sum(part.nbytes for part in past)
        return [replies[i] for i in range(len(prompts))]


def read_in_last_turn(prompt: Row) -> tuple:
    """The ids and pictures that the model had read when it ended its reply before this prompt."""
    if not prompt.turns:
        return ()
    return (*prompt.ids[: prompt.turns[-1].end - 1], *prompt.pictures[: prompt.turns[-1].pictures])


class VLLM:
    """Samples with a vLLM engine. Each time that it wakes, it takes the trainer's weights."""

    name = "vllm"

    def __init__(self, agent: Policy, cfg: Config) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        for name, value in VLLM_DEFAULTS.items():
            os.environ.setdefault(name, value)
        if "RANK" not in os.environ:  # without torchrun, be a world of one
            with socket.create_server(("127.0.0.1", 0)) as free:
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        from vllm import LLM

        ignore_path_in_compile_cache()
        self.agent, self.chat, self.cfg = agent, agent.chat, cfg
        options: dict[str, Any] = {"enforce_eager": True, "kv_cache_memory_bytes": 2**31}
        options["enable_chunked_prefill"] = False  # on a CPU, it crashes a seeded request
        if GPU:
            say("starting vLLM; it may compile for some minutes")
            options = {"enable_sleep_mode": True, "gpu_memory_utilization": agent.vllm_memory(cfg)}
        if agent.lora:
            self.rank = max(8, 1 << (agent.lora.r - 1).bit_length())  # vLLM takes powers of two
            options |= {"enable_lora": True, "max_lora_rank": self.rank}
        if agent.chat.sees:
            options["limit_mm_per_prompt"] = {"image": 64, "video": 0}
        options["dtype"] = str(agent.dtype).removeprefix("torch.")
        with offloaded(agent):
            self.llm = LLM(
                str(agent.base), max_model_len=self.chat.context, max_num_seqs=256, seed=0,
                distributed_executor_backend="external_launcher", generation_config="vllm",
                logprobs_mode="processed_logprobs", enable_prefix_caching=cfg.prefix_caching,
                trust_remote_code=cfg.trust_remote_code, disable_log_stats=True, **options,
            )  # fmt: skip
            self.llm.apply_model(self.ban)
            if GPU:
                self.llm.sleep(level=2)  # this drops the weights and the KV cache

    def ban(self, net: Any) -> None:
        """Ban the ids that the scorer does. A request's own `logit_bias` takes only 1,024."""
        compute_logits, banned = net.compute_logits, self.agent.banned.clone()

        def with_ban(*args: Any, **options: Any) -> Tensor:
            logits = compute_logits(*args, **options)  # [tokens, padded vocab]
            logits[..., self.chat.vocab :] = -math.inf
            return logits.index_fill_(-1, banned, -math.inf)

        net.compute_logits = with_ban

    def close(self) -> None:
        """Shut the engine down, and the process group with it. Asleep, it would crash."""
        self.agent.offload()  # for good: the command is about to end
        if GPU:
            self.llm.wake_up()
        self.llm.llm_engine.engine_core.shutdown()
        gc.freeze()  # vLLM has just undone parallel.launch's

    def serving(self, policy: Policy) -> contextlib.AbstractContextManager["Sampler"]:
        """A teacher that this engine cannot hold is sampled with transformers."""
        if policy is self.agent or fits_engine(self.agent, policy):
            return self.awake_with(policy)
        return Transformers(policy, self.cfg).serving(policy)

    @contextlib.contextmanager
    def awake_with(self, policy: Policy) -> Iterator["Sampler"]:
        """Wake, load the policy, and forget all that older weights computed. Afterwards, sleep.

        In 16 bits, deltas would round away if added to the base, so they are served as an adapter.
        """
        self.version, self.stops, self.error = policy.version, policy.chat.stops, 0.0
        dense, factors = policy, policy.factors()
        if policy.deltas() and policy.dtype != torch.float32:  # a merged teacher, on the agent's base
            dense = self.agent
            factors, self.error = low_rank(policy.deltas(), self.rank)

        in_the_way = [self.agent, policy] if GPU and not self.has_room() else []
        with offloaded(*in_the_way):
            if GPU:
                self.llm.wake_up()  # its memory is now undefined, but Qwen3-VL expects a workspace of zeros
                self.llm.apply_model(lambda net: [x.zero_() for x in getattr(net, "deepstack_input_embeds", [])])
            tensors = dense.as_stored(dense.dense(repeat_tied=True))  # vLLM may copy a tied head
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
            self.adapter = self.llm.collective_rpc(add_adapter, args=(factors,))[0] if factors else None
            self.llm.reset_mm_cache()
            self.llm.llm_engine.reset_encoder_cache()
            self.llm.reset_prefix_cache()
            yield self
            if GPU:
                self.llm.sleep(level=2)

    def has_room(self) -> bool:
        """Whether the engine can wake with the trainer's models still on the GPU."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return free > (self.agent.vllm_memory(self.cfg) + VLLM_EXTRA) * total

    def generate(self, prompts: list[Row], seeds: list[int], sampling: Sampling) -> list[Reply]:
        from vllm import SamplingParams

        requests: list[Any] = [{"prompt_token_ids": self.chat.collapsed(row)} for row in prompts]
        for request, row in zip(requests, prompts, strict=True):
            if row.pictures:
                request["multi_modal_data"] = {"image": [picture.image for picture in row.pictures]}
                request["multi_modal_uuids"] = {"image": [picture.key for picture in row.pictures]}
        params = [
            SamplingParams(
                temperature=sampling.temperature, repetition_penalty=sampling.repetition_penalty,
                top_p=1.0, top_k=0, min_p=0.0, max_tokens=sampling.max_new_tokens, seed=seed,
                logprobs=0, detokenize=False, ignore_eos=True, stop_token_ids=self.stops,
            )
            for seed in seeds
        ]  # fmt: skip
        results = self.llm.generate(requests, params, lora_request=self.adapter, use_tqdm=False)

        replies = []
        for row, result in zip(prompts, results, strict=True):
            if result.prompt_token_ids != row.ids:
                cause = "vLLM and transformers expand this model's pictures differently"
                raise UserError(f"{cause}; use --sampler transformers")
            ids, steps = list(result.outputs[0].token_ids), result.outputs[0].logprobs or []
            logprobs = [step[token].logprob for token, step in zip(ids, steps, strict=True)]
            check_range(logprobs, self.agent.dtype)
            replies.append((ids, logprobs))
        return replies


Sampler = Transformers | VLLM


@contextlib.contextmanager
def offloaded(*policies: Policy) -> Iterator[None]:
    for policy in policies:
        policy.offload()
    yield
    for policy in policies:
        policy.net.to(DEVICE)


def ignore_path_in_compile_cache() -> None:
    """vLLM keys what it has compiled by a model's config and its path, which each run's base/ changes."""
    from vllm.config import ModelConfig

    def without_path(config: Any, compute_hash: Any = ModelConfig.compute_hash) -> str:
        config = copy.copy(config)
        config.model = ""
        return compute_hash(config)

    ModelConfig.compute_hash = without_path


def add_adapter(worker: Any, factors: Factors) -> Any:
    """Give an engine an adapter from memory, and return its request. vLLM's own way is by a file."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper
    from vllm.lora.request import LoRARequest

    manager = worker.model_runner.lora_manager._adapter_manager
    number, limits = next(ADAPTER_IDS), manager.lora_config
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    unscaled = PEFTHelper(r=limits.max_lora_rank, lora_alpha=limits.max_lora_rank, target_modules=[])
    tensors = {f"{name}.lora_{x}.weight": pair[i] for name, pair in factors.items() for i, x in enumerate("AB")}
    adapter = LoRAModel.from_lora_tensors(
        number, tensors, unscaled, DEVICE, limits.lora_dtype, weights_mapper=mapper and mapper.get_rename_mapper()
    )
    manager.add_adapter(adapter)
    if ignored := adapter.loras.keys() - manager.modules.keys():
        raise UserError(f"vLLM cannot adapt the layer {min(ignored)}; use --sampler transformers")
    return LoRARequest(f"adapter-{number}", number, "in memory")


def low_rank(deltas: dict[str, Tensor], rank: int) -> tuple[Factors, float]:
    """About the closest adapter of a rank to dense deltas, and its relative error. Ranks share the work."""
    mine, squares = [], torch.zeros(2, device=DEVICE)  # of the error, and of the deltas
    for name, delta in parallel.shard(list(deltas.items())):
        torch.manual_seed(0)  # the method is randomised
        u, singular, v = torch.svd_lowrank(delta.float(), q=min(rank, *delta.shape), niter=4)
        a, b = (v * singular.sqrt()).T, u * singular.sqrt()
        squares += torch.stack([(delta - b @ a).norm(), delta.float().norm()]).square()
        mine.append((name, (a.to("cpu", delta.dtype), b.to("cpu", delta.dtype))))
    error, whole = parallel.all_reduce(squares).sqrt().tolist()
    return dict(parallel.all_gather(mine)), error / whole if whole else 0.0


def adapts_vision(policy: Policy) -> bool:
    """Whether an adapter has layers on the vision tower, which vLLM ignores. Ours never do."""
    tower = policy.vision()
    return any(layer.base_layer.weight in tower for layer in policy.lora_layers().values())


def fits_engine(agent: Policy, other: Policy) -> bool:
    """Whether an engine built for the agent can serve another policy whole."""
    if other.lora and (adapts_vision(other) or not agent.lora or other.lora.r > agent.lora.r):
        return False
    irrelevant = r'.*"(dtype|torch_dtype|use_cache|_name_or_path|transformers_version)".*'
    configs = [re.sub(irrelevant, "", p.chat.config.to_json_string()).split() for p in (agent, other)]
    return configs[0] == configs[1]


def why_no_vllm(fp32_adapter: bool = False) -> str:
    """Why vLLM cannot start on this machine; empty if it can."""
    if GPU and fp32_adapter:
        return "on a GPU, vLLM runs adapters in 16 bits only, and --dtype is float32"
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    for_cpu = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    if not GPU and not for_cpu and "+cpu" not in importlib.metadata.version("vllm"):
        return "there is no GPU, and the installed vLLM is not a CPU build"
    return ""


def choose(cfg: Config, lora: bool = False, obstacle: str = "") -> type[Sampler]:
    """Decide on a sampler, and say which. Asking for vLLM never falls back."""
    if cfg.sampler == "transformers":
        say("sampler: transformers")
        return Transformers
    obstacle = why_no_vllm(lora and cfg.dtype == "float32") or obstacle
    if obstacle and cfg.sampler == "vllm":
        raise UserError(f"--sampler vllm cannot start: {obstacle}")
    say(f"sampler: transformers ({obstacle})" if obstacle else "sampler: vllm")
    return Transformers if obstacle else VLLM


def for_policy(policy: Policy, cfg: Config) -> Sampler:
    """Start a sampler that serves a policy from a folder just as it is."""
    obstacle = "vLLM ignores this adapter's layers on the vision tower" if adapts_vision(policy) else ""
    return choose(cfg, bool(policy.lora), obstacle)(policy, cfg)
