"""The 7B path with no download: train.py's preflight, on random weights of Qwen2.5-VL-7B's shape.

python bench/gpu.py                                  on one CUDA GPU; it needs 50 GB of temporary disk
python bench/gpu.py --ranks 8 --no-share-prefixes    other flags go to train.py
python bench/gpu.py --shape nano --episodes 2        the same code, on any machine
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import torch
import transformers

from envs.points24 import Points24
from gtr_turbo import nano, parallel

TEXT = {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}
TEXT |= {"num_attention_heads": 28, "num_key_value_heads": 4}
VISION = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16}
SHAPES = {"7b": (TEXT, VISION), "nano": (nano.TEXT, nano.VISION)}


def build(shape: str, folder: Path) -> None:
    """Its tokenizer has a token for each word of the prompts and replies, about as Qwen's has."""
    text, vision = SHAPES[shape]
    words = re.findall(r" ?[A-Za-z]+|[^\w\s]{2,}", " ".join(Points24().phrases()))
    processor = nano.make_processor(sorted(set(words)), fillers=max(0, text.get("vocab_size", 0) - 800))
    shapes = nano.make_config(processor, text, vision)
    del shapes.gtr_turbo_recipe  # it takes the 7B recipe, and not nano's
    with parallel.DEVICE:
        transformers.AutoModelForImageTextToText.from_config(shapes, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    parallel.release_memory()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--ranks", type=int, default=1)
    args, flags = parser.parse_known_args()
    if args.shape != "nano" and not parallel.GPU:
        parser.error("the 7B shape needs a CUDA GPU; try --shape nano")
    with tempfile.TemporaryDirectory() as scratch:
        build(args.shape, model := Path(scratch, "model"))
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={args.ranks}"] * (args.ranks > 1)
        command = ["--task", "points24", "--model", model, "--out", Path(scratch, "run"), "--preflight", *flags]
        sys.exit(subprocess.run([sys.executable, *launcher, ROOT / "train.py", *command]).returncode)
