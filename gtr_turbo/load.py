"""Loading a policy: to play, to train or to teach. Each is checked against its own template and forward pass."""

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from envs import Observation, UserError
from gtr_turbo import parallel, prefixes, weights
from gtr_turbo.chat import Chat
from gtr_turbo.config import Config, seed_of
from gtr_turbo.console import say
from gtr_turbo.parallel import DEVICE
from gtr_turbo.policy import DeltaLinear, Policy, compute_dtype, decoder_linears, wide
from gtr_turbo.records import Message, Row
from gtr_turbo.score import ForwardPass, Sampling

REPLIES = ["Red, then blue.", "Blue.", "It is dark on the left.", "I cannot tell."]
KNOWN: dict[tuple, bool] = {}  # the kinds of model that have passed in this process, and whether they share prefixes


def from_files(model: str | Path, cfg: Config, dtype: torch.dtype | None = None) -> Policy:
    """Load a frozen policy from a model folder, a hub name or an adapter. Its weights stay on the CPU."""
    files, base = weights.verified(model)
    chat = Chat(base.folder, cfg, None if files is base else files.folder)
    check_tokens(chat, files.folder)
    computes_in = compute_dtype(cfg, chat.config.model_type)
    loader: Any = transformers.AutoModelForImageTextToText if chat.sees else transformers.AutoModelForCausalLM
    net, report = loader.from_pretrained(
        base.folder, dtype=dtype or computes_in, attn_implementation="sdpa", use_safetensors=True,
        trust_remote_code=cfg.trust_remote_code, output_loading_info=True, ignore_mismatched_sizes=True,
    )  # fmt: skip
    if wrong := sorted(report["missing_keys"]) + sorted(name for name, *_ in report["mismatched_keys"]):
        raise UserError(f"{base.folder}: the tensor {wrong[0]} is missing, or has another shape than config.json needs")
    if files.lora is not None:
        import peft

        if whole := [name for name in files.files if ".lora_" not in name]:
            raise UserError(f"the adapter {model} replaces {whole[0]}; merge.py makes a whole model of it")
        settings = {key: files.lora[key] for key in ("r", "lora_alpha", "use_rslora") if key in files.lora}
        layers = [name for name, _ in net.named_modules() if f"{weights.canonical(name)}.lora_A.weight" in files.names]
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=layers, **settings), net)
        for name, param in net.named_parameters():
            if ".lora_" in name:
                param.data = files[files.names[weights.canonical(name.replace(".default", ""))]].float().clone()
    policy = Policy(net.requires_grad_(False).eval(), chat, base.folder, computes_in)
    policy.shares_prefixes = cfg.share_prefixes and prefixes.can_share(net)
    for param in policy.vision():
        param.data = param.data.to(wide(param.dtype))
    return policy


def frozen(model: str | Path, cfg: Config) -> Policy:
    """Load a policy that only plays or scores, onto the device."""
    policy = from_files(model, cfg)
    policy.net.to(DEVICE)
    compare(policy)
    return policy


def unrounded(model: str | Path, cfg: Config) -> Policy:
    """Load a policy to teach or to be evaluated. In 16 bits it keeps what rounding takes from weights stored in fp32.

    Of a merge that is close to its base, that is most of the delta.
    """
    policy = frozen(model, cfg)
    files = policy.base_files
    for name, layer in decoder_linears(policy.net).items():
        stored = files.names.get(weights.canonical(f"{name}.weight"))
        if stored and files[stored].itemsize > layer.weight.itemsize:
            policy.net.set_submodule(name, shifted := DeltaLinear(layer))
            shifted.delta = (files[stored].to(DEVICE) - layer.weight).to(policy.dtype)
    return policy


def teacher(agent: Policy, cfg: Config) -> Policy:
    """Load the model that --teacher names. Its distributions are over the ids that the agent may say."""
    check_teacher(cfg, agent.chat)
    policy = unrounded(cfg.teacher, cfg)
    policy.banned = agent.banned
    return policy


def trainable(model: str | Path, cfg: Config) -> Policy:
    """Load a policy to train. Its trainable weights are fp32: an adapter's, if it has or gets one, or else its own."""
    policy = from_files(model, cfg, None if cfg.lora_rank else torch.float32)
    compare(make_trainable(policy, cfg))
    return policy


def make_trainable(policy: Policy, cfg: Config) -> Policy:
    """Add an adapter if --lora-rank asks for one, and choose which weights train, and in what type."""
    net = policy.net
    if cfg.lora_rank and not policy.lora:
        import peft

        if not (layers := decoder_linears(net)):
            raise UserError(f"{type(net).__name__} has no linear layers for LoRA to adapt; give --lora-rank 0")
        pattern = "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name)) for name in layers}))
        torch.manual_seed(seed_of(cfg.seed, "lora"))
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=cfg.lora_rank, lora_alpha=2 * cfg.lora_rank, target_modules=pattern), net
        )
        policy.lora = net.peft_config["default"]
    for layer in net.modules():
        if hasattr(layer, "lora_A"):  # PEFT would cast each input to fp32, and autocast would cast it back
            layer.cast_input_dtype_enabled = False
    tower = set(policy.vision())
    for name, param in net.named_parameters():
        param.requires_grad_(".lora_" in name if policy.lora else not (cfg.freeze_vision and param in tower))
        if_frozen = wide(policy.dtype) if param in tower else policy.dtype
        param.data = param.data.to(torch.float32 if param.requires_grad else if_frozen)
    if parallel.GPU:
        net.gradient_checkpointing_enable({"use_reentrant": False})
        net.disable_input_require_grads()
        kind = transformers.modeling_layers.GradientCheckpointingLayer
        policy.checkpointed = [layer for layer in net.modules() if isinstance(layer, kind)]
    return place(policy, cfg)


def place(policy: Policy, cfg: Config) -> Policy:
    """Move a policy to the device. One that is tuned in full is sharded over the ranks."""
    if cfg.shard and parallel.WORLD > 1 and not policy.lora:
        parallel.fsdp(policy.net.get_decoder().layers, policy.dtype)
    policy.net.to(DEVICE)
    return policy


def frozen_copy(agent: Policy, cfg: Config) -> Policy:
    """Make a frozen copy of the agent's base, as a teacher or a reference. With LoRA, the two share their weights."""
    if not agent.lora:
        policy = place(from_files(agent.base, cfg, torch.float32), cfg)
    else:
        net = copy.deepcopy(agent.net, {id(param): param for param in agent.net.parameters()})
        del net.peft_config
        for name, layer in list(net.named_modules()):
            if hasattr(layer, "lora_A"):
                net.set_submodule(name, DeltaLinear(layer.base_layer))
        policy = Policy(net, agent.chat, agent.base, agent.dtype)
    policy.shares_prefixes = agent.shares_prefixes
    if agent.vision_is_frozen:
        policy.features = agent.features
    return policy


def check_teacher(cfg: Config, chat: Chat, pictures: bool = False) -> None:
    """Refuse a teacher from outside that would read the agent's ids or pictures differently."""
    files, base = weights.verified(cfg.teacher)
    other, sizes = Chat(base.folder, cfg, None if files is base else files.folder), [(56, 56), (1000, 700)]
    if other.fingerprint != chat.fingerprint or other.vocab != chat.vocab:
        raise UserError(f"the teacher {cfg.teacher} has another tokenizer than the model")
    asked = [
        one.encode_prompt("Be brief.", Observation("Ready?")).ids + one.encode_reply("Yes.")[-1:]
        for one in (chat, other)
    ]
    if asked[0] != asked[1]:
        raise UserError(f"the teacher {cfg.teacher} has another chat template than the model, whose rows it must read")
    if other.limit < chat.context:
        raise UserError(f"the teacher reads at most {other.limit} tokens; give --context {other.limit}")
    if pictures and not other.sees:
        raise UserError(f"the task shows pictures, but the teacher {cfg.teacher} reads only text")
    if chat.sees and other.sees and any(other.layout(size) != chat.layout(size) for size in sizes):
        raise UserError(f"the teacher {cfg.teacher} processes pictures differently from the model")


# The check of tokens.


def check_tokens(chat: Chat, folder: Path) -> None:
    """Refuse a model for which a short conversation, as we build it, differs from what transformers makes of it."""
    system = "Be brief." if chat.takes_system else ""
    messages, row = [Message("system", (system,))] if system else [], None
    picture = Image.new("RGB", (56, 56))
    for turn, reply in enumerate(REPLIES[:3]):
        pictures = [picture] if chat.sees and turn == 1 else []
        row = chat.encode_prompt(system, Observation("What do you see?", pictures), row)
        messages.append(Message("user", (*[None] * len(pictures), "What do you see?")))

        dicts = chat.as_dicts(tuple(messages))
        for part in (part for message in dicts if chat.sees for part in message["content"]):
            part |= {"image": picture} if part["type"] == "image" else {}
        made = chat.processor.apply_chat_template(dicts, add_generation_prompt=True, tokenize=True, return_dict=True)
        if row.ids != torch.as_tensor(made["input_ids"]).flatten().tolist():
            raise UserError(f"the model in {folder} is not supported: our ids differ from those of its chat template")

        row.reply(ids := chat.encode_reply(reply))
        messages.append(Message("assistant", (chat.read(row.prompt(row.turns[-1]), ids).removeprefix(chat.lead),)))


# The check of logits. The scorer takes short cuts: it runs body and head apart, hands in the features of pictures and
# its own positions, and shares prefixes. A model that does more in its forward would give wrong log-probs unnoticed.


def probes(policy: Policy) -> Iterator[list[Row]]:
    """Rows with a common prompt: one of text, and one with a picture if the model can see."""
    picture = Image.linear_gradient("L").rotate(90).resize((168, 56))
    for pictures in [[], [picture]] if policy.chat.sees else [[]]:
        rows = [
            policy.chat.encode_prompt("", Observation("Tell me in a few words what you see.", pictures))
            for _ in REPLIES
        ]
        for row, reply in zip(rows, REPLIES, strict=True):
            row.reply(policy.chat.encode_reply(reply)[:4])
        yield rows


def own_logits(policy: Policy, row: Row) -> Tensor:
    """[reply tokens, vocab], by the model's processor and forward, as any user of transformers would get them."""
    chat, inputs = policy.chat, {"input_ids": torch.tensor([row.ids])}
    if row.pictures:
        text = chat.spelt(chat.collapsed(row.prompt(row.turns[0])))
        images = [[picture.image for picture in row.pictures]]
        made = chat.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        inputs |= {name: x for name, x in made.items() if x.shape != made["input_ids"].shape}  # all about pictures
        inputs |= dict.fromkeys(policy.token_types, (inputs["input_ids"] == chat.config.image_token_id).long())
    with policy.unpatched(), policy.autocast(wide(policy.dtype)):
        logits = policy.net(**{name: x.to(DEVICE) for name, x in inputs.items()}, use_cache=False).logits
    return logits[0, row.turns[0].start - 1 : -1, : chat.vocab].float()


def difference(policy: Policy, rows: list[Row], own: Tensor) -> float:
    """How far our logits for the last row are from the model's own, as a share of their spread."""
    ours = policy.logits(ForwardPass(policy, rows, Sampling()).hidden[-len(own) :])
    ours, own = (logits - logits.mean(-1, keepdim=True) for logits in (ours, own))
    return ((ours - own).norm() / own.norm().clamp(min=1e-12)).item()


@contextlib.contextmanager
def refusing(policy: Policy) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{type(policy.net).__name__}, in {policy.base}, is not supported: {cause}") from None


@torch.no_grad()
def compare(policy: Policy) -> None:
    """Refuse a model that flat rows get wrong. One that only shared prefixes get wrong goes without them."""
    kind = (type(policy.net), policy.chat.config.to_json_string(), policy.dtype, policy.shares_prefixes)
    limit = 1e-3 if policy.dtype == torch.float32 else 0.2
    with refusing(policy):
        for rows in [] if kind in KNOWN else probes(policy):
            own = own_logits(policy, rows[-1])
            if policy.shares_prefixes:
                with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
                    if difference(policy, rows, own) <= limit:
                        continue
                policy.shares_prefixes = False
            if (off := difference(policy, rows, own)) > limit:  # NaN is left to check_range, which advises
                raise ValueError(f"our logits differ from those of its own forward pass, by {off:.1%} of their spread")
    if kind not in KNOWN and kind[-1] and not policy.shares_prefixes:
        say("this model cannot share prefixes, so its rows are computed one by one")
    policy.shares_prefixes = KNOWN.setdefault(kind, policy.shares_prefixes)
    policy.features.clear()
