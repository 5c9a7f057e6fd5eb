"""Kill a run with SIGKILL 20 times, and check that it ends bit-identical to one left alone.

    python bench/kills.py

The first kills land in the warm start. Of the rest, half wait for a save to begin, and half come at random.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAGS = """--task points24 --model nano --sampler transformers --sft-steps 40 --iterations 40 --episodes 6
    --eval-episodes 0 --save-minutes 0"""
KILLS, IN_WARM_START = 20, 3


def start(out: Path) -> subprocess.Popen:
    command = [sys.executable, "train.py", *FLAGS.split(), "--out", str(out)]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finished(out: Path) -> list[dict]:
    path = out / "metrics.jsonl"
    return [json.loads(line) | {"seconds": 0} for line in path.read_text().splitlines()] if path.exists() else []


def saving(out: Path) -> bool:
    return any(
        name.endswith(".partial") for folder in (out, out / "state") if folder.is_dir() for name in os.listdir(folder)
    )


def main() -> None:
    rng, where = random.Random(0), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        calm, killed = Path(folder, "calm"), Path(folder, "killed")
        for kill in range(KILLS):
            process, before = start(killed), finished(killed)
            assert process.stderr
            awaited = "with nano" if kill < IN_WARM_START else "turns/s"
            assert any(awaited in line for line in process.stderr), "the run did not go on"
            time.sleep(rng.uniform(0, 3 if kill < IN_WARM_START else 0.3))
            while kill >= IN_WARM_START and kill % 2 and not saving(killed) and process.poll() is None:
                time.sleep(0.001)
            assert process.poll() is None, "the run ended before it was killed"
            process.kill()
            process.communicate()
            where[
                "warm start" if not (killed / "base").exists() else "mid-save" if saving(killed) else "elsewhere"
            ] += 1
            assert finished(killed)[: len(before)] == before, "a finished iteration was lost"
        for out in (killed, calm):
            start(out).communicate()
        assert finished(killed) == finished(calm) and len(finished(calm)) == 41
        for part in ("agent/model.safetensors", "teacher/model.safetensors"):
            assert (killed / part).read_bytes() == (calm / part).read_bytes(), f"{part} differs"
    print(json.dumps({"kills": where, "identical": True}))


if __name__ == "__main__":
    main()
