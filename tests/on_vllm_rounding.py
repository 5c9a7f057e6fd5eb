"""Run by test_vllm.py: the weights that a bf16 engine holds, for a base in fp32, and its cache's key."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from helpers import settings

from envs import UserError
from gtr_turbo import load, samplers

cfg = settings(sys.argv[1], sampler="vllm", lora_rank=4, dtype="bfloat16")
agent = load.trainable(sys.argv[1], cfg)
engine = samplers.choose(cfg)(agent, cfg)
ours = agent.net.get_decoder().layers[0].mlp.down_proj.base_layer.weight


def is_ours(net):
    layer = net.language_model.model.layers[0].mlp.down_proj.base_layer
    identity = torch.eye(ours.shape[1], dtype=ours.dtype, device=ours.device)
    return torch.equal(layer.quant_method.apply(layer, identity).T, ours)  # a CPU packs its weights


with engine.serving(agent):
    (served,) = engine.llm.apply_model(is_ours)
    try:
        engine.llm.collective_rpc(samplers.add_adapter, args=({"lm_head": (ours[:4], ours[:, :4])},))
    except UserError as error:
        refusal = str(error)
engine.close()

from vllm.config import ModelConfig

with tempfile.TemporaryDirectory() as other_run:
    other = shutil.copytree(agent.base, Path(other_run, "base"))
    ours, copied = (ModelConfig(str(folder)).compute_hash() for folder in (agent.base, other))
    changed = shutil.copytree(other, Path(other_run, "changed"))
    (changed / "config.json").write_text((other / "config.json").read_text().replace('"silu"', '"gelu"'))
    keys = {"a copy": ours == copied, "another model": ours == ModelConfig(str(changed)).compute_hash()}
print(json.dumps({"served": served, "refusal": refusal, "same key": keys}))
