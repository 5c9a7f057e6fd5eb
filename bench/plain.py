"""Play a LoRA run's agent with nothing but transformers and PEFT: an independent check of what the run reports.

    python bench/plain.py runs/smolvlm/numberline

Of this repo it uses only the task. Play is greedy, and the task must be one whose turns stand alone.
"""

import argparse
import functools
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import envs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, default=200)
    args = parser.parse_args()
    settings = json.loads((args.run / "config.json").read_text())["settings"]
    task = envs.make(settings["task"], **settings["task_option"])
    processor = AutoProcessor.from_pretrained(args.run / "base")
    net = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(args.run / "base"), args.run / "agent")

    @functools.cache  # a greedy reply depends on the observation alone
    def reply(text: str, size: tuple[int, int], pixels: bytes) -> str:
        content = [{"type": "image", "image": Image.frombytes("RGB", size, pixels)}, {"type": "text", "text": text}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = net.generate(**inputs, do_sample=False, max_new_tokens=settings["max_new_tokens"])
        return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    wins = 0
    for seed in range(args.episodes):
        observation, info = task.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            (picture,) = observation.pictures
            action, _ = task.parse(reply(observation.text, picture.size, picture.tobytes()))
            observation, _, terminated, truncated, info = task.step(action)
        wins += info["success"]
    print(json.dumps({"episodes": args.episodes, "success": wins / args.episodes}))


if __name__ == "__main__":
    main()
