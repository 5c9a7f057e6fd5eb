import importlib
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import rollout
from envs import Observation
from gtr_turbo import cli, config, load, parallel, problems, samplers
from gtr_turbo.settings import layers, stack
from gtr_turbo.weights import Checkpoint

GPUS = os.environ.get("TEST_GPUS", "")  # those that the tests hide; see hide_gpus.py
ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
LEVER = f"{ROOT}/tests/toy.py:Lever"
QUIZ = f"{ROOT}/tests/toy.py:Quiz"
TALK = f"{ROOT}/tests/toy.py:Talk"
GLANCE = f"{ROOT}/tests/toy.py:Glance"
KEY = "sk-only-for-this-test"  # of the `server` fixture
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def data(name):
    if not (DATA / name).exists():
        pytest.skip(f"the outside data {name} is not beside the checkout")
    return DATA / name


def argv(**flags):
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(config.dashed(name if value else f"no_{name}"))
        elif isinstance(value, dict):
            words += [word for key in value for word in (config.dashed(name), f"{key}={value[key]}")]
        else:
            words += [config.dashed(name), *map(str, value if isinstance(value, list) else [value])]
    return words


def stage(name, **flags):
    """Run a stage in this process, from its command line."""
    return importlib.import_module(name).main(cli.flags(name, None, argv(**flags)))


def settings(base, **changes):
    """The settings of the lever task, without the checks that flags get."""
    return stack(layers("sft", {"task": LEVER, "model": str(base), **changes}, gpu=False))


def play(policy, cfg, iteration=0):
    pool = cfg.make_pool(train=True)
    with samplers.Transformers(policy, cfg).serving(policy) as sampler:
        return rollout.rollout(sampler, policy.chat, pool, problems.for_training(pool.rules, cfg, iteration), cfg)


def nudge(policy, scale=0.02, only="", seed=0):
    """Move the trainable weights at random."""
    generator = torch.Generator().manual_seed(seed)
    for name, param in policy.trainable().items():
        if only in name:
            param.data += scale * torch.randn(param.shape, generator=generator).to(param.device)
    policy.features.clear()
    return policy


def save(policy, folder):
    with parallel.atomic(folder) as scratch:
        policy.write(scratch)


def nudged_copy(base, out, **changes):
    save(nudge(load.trainable(base, settings(base, **changes)), seed=sum(Path(out).name.encode())), out)
    return out


def rows_that_share(chat, pictures=True):
    """Turns of three episodes. Two differ only in their picture, and one goes on as a conversation with a second."""
    rng, rows = random.Random(0), []
    for colour, size in [("red", (56, 56)), ("blue", (56, 56)), ("green", (84, 28))]:
        shown = [Image.new("RGB", size, colour)] if pictures else []
        for turn in range(4):
            rows.append(
                chat.encode_prompt("Be brief.", Observation("These are the long rules. So far: " + "x" * turn, shown))
            )
            rows[-1].reply([*(rng.randrange(30, 33) for _ in range(turn + 1)), chat.stop])
    rows.append(chat.encode_prompt("Be brief.", Observation("Again", shown), after=rows[-1]))
    rows[-1].reply([40, chat.stop])
    rows.append(rows[0])
    rng.shuffle(rows)
    return rows


def tensors(folder):
    files = Checkpoint(folder)
    return {name: files[name].clone() for name in files.files}


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(a, b):
    torch.testing.assert_close(tensors(a), tensors(b), atol=0, rtol=0)


def assert_same_run(a, b):
    for part in {"agent", "teacher"} & {path.name for path in a.iterdir()}:
        assert_same_weights(a / part, b / part)
    assert [line | {"seconds": 0} for line in metrics(b)] == [line | {"seconds": 0} for line in metrics(a)]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def page_of(folder):
    import report  # matplotlib takes a while, and the scripts that import this file need none

    return report.page(report.compare([report.read(Path(folder))]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, port=None):
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        "--master_addr=127.0.0.1",
        f"--master_port={port or free_port()}",
    ]


def environment(**extra):
    paths = [extra.pop("PYTHONPATH", ""), ROOT, ROOT / "tests"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(p) for p in paths if p), "OMP_NUM_THREADS": "1"} | extra


def process(*words, cwd=ROOT, typed=None, **env):
    """Run Python in a new process, which may fail."""
    command, env = [sys.executable, *map(str, words)], environment(**env)
    return subprocess.run(command, cwd=cwd, env=env, input=typed, capture_output=True, text=True, timeout=1200)


def python(*words, **env):
    """Run Python in a new process, which must succeed. Returns the JSON on its last line of stdout."""
    done = process(*words, **env)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def without_torch(*words):
    """The same for a command that must not import torch. Returns all that it said."""
    done = process("-X", "importtime", *words)
    assert done.returncode == 0 and " torch\n" not in done.stderr, done.stderr[-4000:]
    return done
