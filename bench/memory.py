"""The memory budget of docs/performance.md, computed from the models' shapes. Nothing here is measured.

python bench/memory.py
"""

import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from gtr_turbo.config import Config
from gtr_turbo.score import CHUNK_LOGITS

# layers, width, MLP, KV width, vocabulary, whether the output head is the embedding
SHAPES = {"3B": (36, 2048, 11008, 256, 151936, True), "7B": (28, 3584, 18944, 512, 152064, False)}
VISION = 32 * (4 * 1280**2 + 3 * 1280 * 3420) + 5120 * (5120 + 3584)
OVERHEAD = 2e9  # an allowance for the CUDA context, NCCL and the graphs of a sleeping vLLM
USABLE = 0.98  # a card shows a little less than its name says


def pinned(sizes: list[float]) -> float:
    """The host memory that holds a sleeping engine's bf16 tensors. Torch rounds each up to a power of two."""
    return sum(2 ** math.ceil(math.log2(2 * size)) for size in sizes)


def budget(shape: str, lora: bool, gpus: int, card: float, cfg: Config) -> dict[str, float]:
    """Bytes on one GPU at each stage's peak, and on the host for all ranks."""
    layers, width, mlp, kv, vocab, tied = SHAPES[shape]
    linears = [(width, width)] * 2 + [(width, kv)] * 2 + [(width, mlp)] * 3
    decoder, ends = layers * sum(a * b for a, b in linears), vocab * width * (1 if tied else 2)
    frozen, engine = 2 * (decoder + ends + VISION), cfg.vllm_memory * card
    fused = [width * (width + 2 * kv), width * width, 2 * width * mlp, width * mlp]  # vLLM's matrices in a layer
    asleep = pinned(fused * layers + [vocab * width] * (1 if tied else 2) + [VISION])
    tokens = min(cfg.token_budget, 1024 // cfg.minibatches * 450 // gpus)  # 1,024 turns of 450 tokens
    layer, logits = 2 * (3 * mlp + 6 * width), 4 * 3 * CHUNK_LOGITS  # one layer's bf16 activations; one chunk's logits
    forward, backward = cfg.token_budget * layer + logits, tokens * (4 * layers * width + 2 * layer) + logits
    if lora:
        adapter = 4 * layers * cfg.lora_rank * sum(a + b for a, b in linears)
        held = frozen + 3 * adapter  # with Adam's two moments
        stages = {"rollout": engine + 3 * adapter, "guidance": held + 2 * decoder + forward}
        stages["update"] = held + adapter * (2 if gpus > 1 else 1) + backward
        trainer = frozen + adapter + 2 * decoder  # with the teacher's deltas, while vLLM serves it
        host = gpus * (asleep + pinned([adapter / 4]) + trainer) + cfg.iterations * adapter  # and the files
    else:
        tuned = 4 * (decoder / gpus + ends)
        held = 4 * tuned + 5 * 4 * (decoder + ends) / gpus + 6 * VISION  # weights, moments, teacher; base, four sums
        stages = {"rollout": engine + held - (tuned if gpus == 1 else 0), "guidance": held + forward}
        stages["update"] = held + tuned + 4 * ends * (gpus > 1) + backward
        host = gpus * (asleep + 2 * frozen)  # vLLM asleep, and the fp32 model as it loads
    return {stage: size + OVERHEAD for stage, size in stages.items()} | {"host": host}


if __name__ == "__main__":
    print("| model | tuning | GPUs | rollout | guidance | update | fits | host |\n" + "|---" * 8 + "|")
    for shape in SHAPES:
        for lora in (True, False):
            for gpus, card in [(1, 40), (1, 80), (8, 40), (8, 80)]:
                sizes = budget(shape, lora, gpus, card * 2**30, Config())
                host, fits = sizes.pop("host"), max(sizes.values()) < USABLE * card * 2**30
                cells = [
                    shape,
                    "LoRA" if lora else "full",
                    f"{gpus} x {card}",
                    *(f"{s / 2**30:.0f}" for s in sizes.values()),
                ]
                print("| " + " | ".join([*cells, "yes" if fits else "no", f"{host / 2**30:.0f}"]) + " |")
