"""Loading a policy, to play, train or teach, and checking it against plain transformers."""

import contextlib
import copy
import math
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from envs import Observation, UserError
from gtr_turbo import parallel, score, weights
from gtr_turbo.chat import Chat
from gtr_turbo.cli import say
from gtr_turbo.config import Config, seed_of
from gtr_turbo.parallel import DEVICE
from gtr_turbo.policy import DeltaLinear, Policy, compute_dtype, decoder_linears, wide
from gtr_turbo.records import Message, Row
from gtr_turbo.weights import Checkpoint, canonical

REPLIES = ["Red, then blue.", "Blue.", "It is dark on the left.", "I cannot tell."]
PASSED: dict[tuple, bool] = {}  # the kinds of model checked so far, and whether they share prefixes


def rounded(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Cast a weight. From fp32 to 16 bits the rounding is stochastic, with a seed from its name.

    A warm start or a merge is a 16-bit model plus a small change. Rounding to the nearest value
    would give that model back, whereas this keeps the change on average.
    """
    if weight.itemsize <= dtype.itemsize:
        return weight.to(dtype)
    exact = weight.to(DEVICE)
    nearest = exact.to(dtype)
    infinity = torch.full_like(nearest, math.inf)
    below = torch.where(nearest <= exact, nearest, nearest.nextafter(-infinity))
    above = below.nextafter(infinity)
    generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(canonical(name).encode()))
    draws = torch.rand(exact.shape, generator=generator, device=DEVICE)
    return torch.where(draws * (above - below) < exact - below, above, below).to(weight.device)


def from_files(model: str | Path, cfg: Config, dtype: torch.dtype | None = None) -> Policy:
    """Load a frozen policy from a model folder, a hub name or an adapter, onto the CPU."""
    files, base = weights.verified(model)
    chat = Chat(base.folder, cfg, files.folder)
    check_tokens(chat, files.folder)
    computes_in = compute_dtype(cfg, chat.config.model_type)
    options = {"attn_implementation": "sdpa", "trust_remote_code": cfg.trust_remote_code}
    net = base.from_pretrained(dtype=dtype or computes_in, **options)
    policy = Policy(net, chat, base, computes_in)

    tower = policy.vision()
    for name, param in net.named_parameters():
        stored = base.names.get(canonical(name), "")
        weight = base[stored] if base.dtypes.get(stored) == "F32" and param.itemsize < 4 else param.data
        param.data = rounded(weight, wide(param.dtype) if param in tower else param.dtype, name)
    if files.lora is not None:
        load_adapter(policy, files)
    net.requires_grad_(False).eval()

    if score.has_plain_attention(net):
        score.use_tree_attention(net)
        policy.shares_prefixes = cfg.share_prefixes
    return policy


def add_adapter(policy: Policy, **settings: Any) -> None:
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(**settings), policy.net)
    policy.lora = policy.net.peft_config["default"]


def load_adapter(policy: Policy, files: Checkpoint) -> None:
    """transformers' own `load_adapter` would round the factors to the base's 16 bits."""
    if whole := [name for name in files.files if ".lora_" not in name]:
        raise UserError(f"the adapter {files.folder} replaces {whole[0]}; merge.py makes a whole model of it")
    layers = [name for name, _ in policy.net.named_modules() if files.factors(f"{name}.weight")]
    scaling = {key: files.lora[key] for key in ("r", "lora_alpha", "use_rslora") if key in files.lora}
    add_adapter(policy, target_modules=layers, **scaling)
    for name, layer in policy.lora_layers().items():
        a, b = (files[factor].float().clone() for factor in files.factors(f"{name}.weight"))
        layer.lora_A.default.weight.data, layer.lora_B.default.weight.data = a, b


def frozen(model: str | Path, cfg: Config) -> Policy:
    """Load a policy that only plays or scores, onto the device."""
    policy = from_files(model, cfg)
    policy.net.to(DEVICE)
    check_logits(policy)
    return policy


def teacher(agent: Policy, cfg: Config) -> Policy:
    """Load the model that --teacher names. Its softmax is over the ids that the agent may say."""
    check_teacher(cfg, agent.chat)
    policy = frozen(cfg.teacher, cfg)
    policy.banned = agent.banned
    return policy


def trainable(model: str | Path, cfg: Config) -> Policy:
    """Load a policy to train. Its trainable weights are fp32: an adapter's, or else its own."""
    policy = from_files(model, cfg, None if cfg.lora_rank else torch.float32)
    net = policy.net
    if cfg.lora_rank and not policy.lora:
        patterns = {re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(x)) for x in decoder_linears(net)}
        if not patterns:
            raise UserError(f"{type(net).__name__} has no linear layers to adapt; give --lora-rank 0")
        torch.manual_seed(seed_of(cfg.seed, "lora"))
        layers = "|".join(sorted(patterns))
        add_adapter(policy, r=cfg.lora_rank, lora_alpha=2 * cfg.lora_rank, target_modules=layers)
    for layer in policy.lora_layers().values():
        layer.cast_input_dtype_enabled = False  # PEFT would cast to fp32, and autocast back

    tower = policy.vision()
    for name, param in net.named_parameters():
        trains = ".lora_" in name if policy.lora else not (cfg.freeze_vision and param in tower)
        if_frozen = wide(policy.dtype) if param in tower else policy.dtype
        dtype = torch.float32 if trains else if_frozen
        param.data = rounded(param.data, dtype, name.replace(".base_layer", ""))
        param.requires_grad_(trains)
    if parallel.GPU:
        net.gradient_checkpointing_enable({"use_reentrant": False})
        net.disable_input_require_grads()
        policy.checkpointed = [x for x in net.modules() if isinstance(x, GradientCheckpointingLayer)]
    check_logits(place(policy, cfg))
    return policy


def place(policy: Policy, cfg: Config) -> Policy:
    """Move a policy to the device. One that is tuned in full is sharded over the ranks."""
    if cfg.shard and parallel.WORLD > 1 and not policy.lora:
        parallel.fsdp(policy.net.get_decoder().layers, policy.dtype)
    policy.net.to(DEVICE)
    return policy


def frozen_copy(agent: Policy, cfg: Config) -> Policy:
    """A frozen copy of the agent's base, as teacher or reference. With LoRA it takes no memory."""
    if agent.lora:
        net = copy.deepcopy(agent.net, {id(param): param for param in agent.net.parameters()})
        del net.peft_config
        for name in agent.lora_layers():
            net.set_submodule(name, DeltaLinear(net.get_submodule(name).base_layer))
        policy = Policy(net, agent.chat, agent.base_files, agent.dtype)
    else:
        policy = place(from_files(agent.base, cfg, torch.float32), cfg)
    policy.shares_prefixes = agent.shares_prefixes
    if agent.vision_is_frozen:
        policy.features = agent.features
    return policy


# Checks


def check_teacher(cfg: Config, chat: Chat, pictures: bool = False) -> None:
    """Refuse a teacher from outside that would read the agent's ids or pictures differently."""
    files, base = weights.verified(cfg.teacher)
    other, name = Chat(base.folder, cfg, files.folder), f"the teacher {cfg.teacher}"

    def exchange(one: Chat) -> list[int]:
        return [*one.encode_prompt("Be brief.", Observation("Ready?")).ids, one.stop]

    if other.fingerprint != chat.fingerprint or other.vocab != chat.vocab:
        raise UserError(f"{name} has another tokenizer than the model")
    if exchange(other) != exchange(chat):
        raise UserError(f"{name} has another chat template than the model, whose ids it must read")
    if other.limit < chat.context:
        raise UserError(f"{name} reads at most {other.limit} tokens; give --context {other.limit}")
    if pictures and not other.sees:
        raise UserError(f"the task shows pictures, but {name} reads only text")
    sizes = [(56, 56), (1000, 700)] if chat.sees and other.sees else []
    if any(other.layout(size) != chat.layout(size) for size in sizes):
        raise UserError(f"{name} processes pictures differently from the model")


def plain_inputs(chat: Chat, messages: tuple[Message, ...], picture: Image.Image) -> Any:
    """A conversation as any user of transformers would encode it."""
    dicts = chat.as_dicts(messages, image=picture)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return chat.processor.apply_chat_template(dicts, add_generation_prompt=True, **options)


def check_tokens(chat: Chat, folder: Path) -> None:
    """Refuse a model if a conversation, as we build it, differs from its template's."""
    system = "Be brief." if chat.takes_system else ""
    messages = [Message("system", (system,))] if system else []
    picture, row = Image.new("RGB", (56, 56)), None
    for turn, reply in enumerate(REPLIES[:3]):
        pictures = [picture] if chat.sees and turn == 1 else []
        row = chat.encode_prompt(system, Observation("What do you see?", pictures), row)
        messages.append(Message("user", (*[None] * len(pictures), "What do you see?")))
        if row.ids != plain_inputs(chat, tuple(messages), picture)["input_ids"][0].tolist():
            raise UserError(f"the model in {folder} is not supported: our ids differ from those of its chat template")
        row.reply(chat.encode_reply(reply))
        messages.append(chat.last_reply(row))


def plain_logits(policy: Policy, row: Row, picture: Image.Image) -> Tensor:
    """[reply tokens, vocab], by the model's own processor and forward pass."""
    ids = torch.tensor([row.ids])
    inputs = {"input_ids": ids}
    if row.pictures:
        made = plain_inputs(policy.chat, row.messages, picture)
        inputs |= {name: x for name, x in made.items() if x.shape != made["input_ids"].shape}
        inputs |= policy.picture_masks(ids)
    with policy.autocast(wide(policy.dtype)):
        out = policy.net(**{name: x.to(DEVICE) for name, x in inputs.items()}, use_cache=False)
    return out.logits[0, row.turns[0].start - 1 : -1, : policy.chat.vocab].float()


def logit_error(policy: Policy, rows: list[Row], plain: Tensor) -> float:
    """How far our logits for the last row are from the plain ones, relative to their spread."""
    ours = policy.logits(score.ForwardPass(policy, rows, score.Sampling()).hidden[-len(plain) :])
    ours, plain = (logits - logits.mean(-1, keepdim=True) for logits in (ours, plain))
    return ((ours - plain).norm() / plain.norm().clamp(min=1e-12)).item()


def probe(policy: Policy, with_picture: bool) -> None:
    """Score rows with one prompt: four by a mask, and two by copies. If only sharing errs, it is turned off."""
    picture = Image.linear_gradient("L").rotate(90).resize((168, 56)).convert("RGB")
    asked = Observation("Tell me in a few words what you see.", [picture] * with_picture)
    rows = [policy.chat.encode_prompt("", asked) for _ in REPLIES]
    for row, reply in zip(rows, REPLIES, strict=True):
        row.reply(policy.chat.encode_reply(reply)[:4])
    plain = plain_logits(policy, rows[-1], picture)
    limit = 1e-3 if policy.dtype == torch.float32 else 0.2

    if policy.shares_prefixes:
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
            if all(logit_error(policy, some, plain) <= limit for some in (rows, rows[-2:])):
                return
        policy.shares_prefixes = False
        say("this model cannot share prefixes, so its rows are computed one by one")
    error = logit_error(policy, rows, plain)
    if error > limit:  # NaN is left to check_range, which gives advice
        raise ValueError(f"our logits differ from those of its own forward pass, by {error:.1%}")


@torch.no_grad()
def check_logits(policy: Policy) -> None:
    """Refuse a model that our short cuts get wrong. We run body and head apart, and hand in
    pictures' features and positions, so a forward pass that does more would go unnoticed."""
    family = type(policy.net).__name__
    kind = (family, policy.chat.config.to_json_string(), policy.dtype, policy.shares_prefixes)
    if kind not in PASSED:
        try:
            for with_picture in sorted({False, policy.chat.sees}):
                probe(policy, with_picture)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = weights.first_line(error)
            raise UserError(f"{family}, in {policy.base}, is not supported: {cause}") from None
    policy.shares_prefixes = PASSED.setdefault(kind, policy.shares_prefixes)
    policy.features.clear()
