"""Run by test_vllm.py: the weights that a bf16 engine holds, for a base that is stored in fp32."""

import json
import sys

import torch
from helpers import settings

from gtr_turbo import load, samplers

cfg = settings(sys.argv[1], sampler="vllm", lora_rank=4, dtype="bfloat16")
agent = load.trainable(sys.argv[1], cfg)
engine = samplers.choose(cfg)(agent, cfg)
ours = agent.net.get_decoder().layers[0].mlp.down_proj.base_layer.weight


def is_ours(net):
    layer = net.language_model.model.layers[0].mlp.down_proj.base_layer
    identity = torch.eye(ours.shape[1], dtype=ours.dtype, device=ours.device)
    return torch.equal(layer.quant_method.apply(layer, identity).T, ours)  # a CPU packs its weights


(from_files,) = engine.llm.apply_model(is_ours)
with engine.serving(agent):
    (served,) = engine.llm.apply_model(is_ours)
engine.close()
print(json.dumps({"from_files": from_files, "served": served}))
