"""Visual search, as in ViGoRL: answer a question about a large picture, by zooming in on points."""

import functools
import math
import random
import re
from typing import Any

from PIL import Image, ImageDraw

from .common import scenes
from .common.files import load_picture
from .common.task import MARK, Observation, Options, Span, Start, Step, Task, UserError, read_json
from .data import questions
from .data.answers import same_answer
from .data.choices import LETTERS, lettered, names_choice

Point = tuple[int, int]
ABLATIONS = ["baseline", "no_crop", "black_image", "no2_noviz", "no23_multi_round", "no123_rethink"]
ROUNDS = 4  # observations, after which the answer is forced
CALL = '<tool_call>{{"name": "search_coordinate", "arguments": {{"coordinate": [{}, {}]}}}}</tool_call>'
RULES = "Answer the multiple-choice question about the picture. Begin each reply by thinking, in <think></think>. "
ANSWER = "give the letter of one option, as in <answer>A</answer>."
SYSTEM = f"{RULES}Then either zoom in on a pixel of the first picture with {CALL.format('x', 'y')}, or {ANSWER}"
SYSTEM_WITHOUT_TOOL = f"{RULES}Then {ANSWER}"
OPEN_ENDED = {"multiple-choice ": "", ANSWER: "give a short answer, as in <answer>red</answer>."}  # changes to those
FORCED = "<think>I have no rounds left, so I answer from what I know.</think>\n<answer>"
NOTES = {
    "no2_noviz": "Your point is noted.",
    "no23_multi_round": "\nThis is the picture again. Build on your thoughts above.",
    "no123_rethink": "Think about the question once more.",
    "malformed": "That reply held neither a valid call nor an answer.",
    "outside": "That point is outside the picture.",
}
INSIDE = r"(?:(?!</?(?:think|tool_call|answer|observation)>).)*"  # any text without a tag
# A choice such as "Both A and B" or "None of the above" needs the others to stay in their order.
REFERS = r"(?i)\b[a-j]\)? ?(,|&|\+|and|or|nor) ?\(?[a-j]\b(?! \w\w\w)|the above|of these"
REFERS += r"|\b(option|choice|only|as|not) \(?[a-j]\)?\.?\Z"
GRAMMAR = re.compile(rf"<think>{INSIDE}</think>\s*<(tool_call|answer)>{INSIDE}</\1>", re.DOTALL)
open_recent = functools.lru_cache(maxsize=8)(load_picture)  # a group's episodes start in a row


def after_thought(reply: str) -> str:
    """A tag that a thought quotes is no action."""
    return re.sub(r"\A\s*<think>.*?</think>", "", reply, flags=re.DOTALL)


def answer_in(reply: str) -> str:
    found = re.search(rf"<answer>({INSIDE})</answer>", after_thought(reply), re.DOTALL)
    return found[1].strip() if found else ""


def point_in(reply: str) -> Point | None:
    found = re.search(rf"<tool_call>\s*(\{{{INSIDE}\}})\s*</tool_call>", after_thought(reply), re.DOTALL)
    match read_json(found[1] if found else ""):
        case {"name": "search_coordinate", "arguments": {"coordinate": [x, y]}} if type(x) is type(y) is int:
            return x, y
    return None


def format_reward(well_formed: bool, points: list[Point]) -> float:
    """0, or 1 + 0.2 (d - 1) for d >= 1 points at least 10 pixels from each one counted before."""
    counted: list[Point] = []
    for x, y in points:
        if all((x - a) ** 2 + (y - b) ** 2 >= 100 for a, b in counted):
            counted.append((x, y))
    return well_formed * (1 + 0.2 * max(0, len(counted) - 1))


def overview_size(size: tuple[int, int], pixels: int, grid: dict[str, int]) -> tuple[int, int]:
    """A size of about this shape and at most `pixels`, which the processor will not change."""
    step, least, most = grid.get("step", 1), grid.get("least", 1), min(pixels, grid.get("most", pixels))
    scale = min(1, math.sqrt(most / math.prod(size)))
    sides = [max(step, int(side * scale + 1e-6) // step * step) for side in size]
    while math.prod(sides) < least:
        sides[sides[0] * size[1] > sides[1] * size[0]] += step
    return sides[0], sides[1]


class VStar(Task):
    conversation, points, max_turns = True, True, ROUNDS + 1
    reading_options = ("encoding", "ignore")
    recipe = {
        "model": "Qwen/Qwen2.5-VL-3B-Instruct", "algo": "grpo", "lora_rank": 0, "lr": 1e-6, "iterations": 500,
        "episodes": 1024, "context": 32768, "max_new_tokens": 512, "eval_temperature": 0.5, "eval_every": 25,
        "sft_lr": 1e-6, "sft_batch": 32, "live_episodes": 128, "vllm_memory": 0.3,
        "opd": {"iterations": 100, "episodes": 64},
    }  # fmt: skip
    nano_recipe = {
        "task_option": {"scene": "56", "offset": "14", "crop": "28"}, "max_new_tokens": 24, "live_episodes": 512,
        "sft_steps": 400, "sft_batch": 16, "sft_lr": 1e-3, "nano_spread": 0.12, "iterations": 20, "episodes": 128,
        "eval_every": 5, "sft_clip": 0.2, "context": 2048, "eval_temperature": 0.0, "lr": 1e-4,
    }  # fmt: skip

    def __init__(
        self,
        train: bool = False,
        data: str = "",
        split: str = "",
        ablation: str = "baseline",
        offset: int = 182,  # a crop reaches this far from its point, in pixels of the full picture
        crop: int = 672,  # and is stretched to this side
        dot: bool = False,  # mark the point in the crop
        pixels: int = 2048 * 2048,  # the most in the overview
        scene: int = 448,  # the side of a generated scene's overview
        encoding: str = "",
        ignore: str = "",
    ) -> None:
        if ablation not in ABLATIONS:
            raise UserError(f"unknown ablation {ablation!r}; choose one of {', '.join(ABLATIONS)}")
        if not (1 <= offset <= 4096 and 28 <= crop <= 4096 and pixels >= 28 * 28):
            raise UserError("vstar needs an offset from 1 to 4096, a crop from 28 to 4096, and pixels of at least 784")
        if scene % 56 or not 0 < scene <= 2016:
            raise UserError(f"the option scene={scene} must be a multiple of 56, up to 2016")
        self.ablation, self.has_tool = ablation, ablation != "no123_rethink"
        self.offset, self.crop, self.dot, self.pixels, self.scene = offset, crop, dot, pixels, scene
        self.system = SYSTEM if self.has_tool else SYSTEM_WITHOUT_TOOL
        self.rows = questions.load(data, split, train, encoding, ignore) if data else None
        self.prefill: str | None = None  # outside an episode it is unknown
        if self.rows:
            self.problems, self.remark = len(self.rows), self.rows.remark
            self.unread = [name for name in self.rows.schema.unused if name != "category"]
            for old, new in [] if self.rows[0].choices else OPEN_ENDED.items():
                self.system = self.system.replace(old, new)

    def identities(self) -> list[str]:
        return self.rows.identities if self.rows else []

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        rng, options, self.kind = random.Random(seed), options or {}, ""
        if self.rows:
            posed = self.rows[index := self.problem(seed, options)]
            question, self.answers = posed.question.replace(MARK, "").strip(), posed.answers
            choices, rng = list(dict.fromkeys(posed.choices)), random.Random(f"options {seed}")
            right = posed.choices[LETTERS.index(posed.answers[0])] if choices else ""
            self.kind = str(self.rows.table[index].get("category") or "").strip()
            self.picture = source = open_recent(posed.pictures[0], OSError)
        else:
            self.picture, tags = scenes.scene(rng, self.scene)
            source, choices, right = self.picture.reduce(scenes.SHRINK), list(scenes.PRINTS), tags[0].print
            question = f"What is printed on the {tags[0].colour} tag?"
            self.tour = tags[: rng.choice([0, 0, 0, 0, 0, 0, 1, 2, 3, 4])]  # the expert's
        self.overview = source.resize(overview_size(source.size, self.pixels, options.get("grid", {})))
        is_ordered = self.rows and any(re.search(REFERS, choice) for choice in choices)
        self.options = posed.choices if is_ordered else rng.sample(choices, len(choices))
        self.right = self.options.index(right) if choices else 0
        self.turn, self.prefill, self.well_formed, self.calls = 0, "", True, list[Point]()
        size = "The picture is {} x {} pixels.\n".format(*self.overview.size)
        self.question, self.about = question, {"kind": self.kind} if self.kind else {}
        return Observation(size + question + lettered(self.options), [self.overview]), self.about

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """The action is the whole reply, if it holds a call or an answer: its order counts too."""
        prefill = self.prefill
        if prefill is None:  # a teacher's reply: forced, if it closes an answer never opened
            prefill = FORCED if re.match(f"{INSIDE}</answer>", reply, re.DOTALL) else ""
        whole = (prefill + reply).strip()
        usable = answer_in(whole) or (self.has_tool and point_in(whole))
        action = re.search(r"<tool_call>|<answer>|\Z", reply)
        return (whole if usable else None), (0, action.start() if action and not prefill else 0)

    def step(self, action: str | None) -> Step:
        self.turn += 1
        answer, point = answer_in(action or ""), point_in(action or "")
        self.well_formed &= bool((answer or point) and GRAMMAR.fullmatch(action or ""))
        over = self.turn > ROUNDS or (bool(answer) and self.has_tool)
        self.calls += [point] if point and self.has_tool and not over else []
        if not self.options:
            raw = aware = any(same_answer(answer, gold, self.question) for gold in self.answers)
        else:
            raw, aware = answer == LETTERS[self.right], names_choice(answer, self.options, self.right)
        form = format_reward(self.well_formed and bool(answer), self.calls)
        scores = {"raw_accuracy": over and raw, "accuracy": over and aware, "format": over * form}
        info: dict[str, Any] = {"success": scores["accuracy"], "scores": scores | {"tool_calls": len(self.calls)}}
        info |= self.about
        if over:
            return Observation(""), 0.6 * raw + 0.4 * form, True, False, info
        note, pictures = self.look(point)
        self.prefill = FORCED if self.turn == ROUNDS else ""
        seen = Observation(f"{note}\n</observation>", pictures, "<observation>\n", self.prefill)
        return seen, 0.0, False, False, info

    def look(self, point: Point | None) -> tuple[str, list[Image.Image]]:
        """What comes back from a call: a note, and pictures."""
        side = (self.crop, self.crop)
        if not self.has_tool or (point and self.ablation in NOTES):
            return NOTES[self.ablation], [self.overview] * (self.ablation == "no23_multi_round")
        if point is None:
            return NOTES["malformed"], []
        if self.ablation == "no_crop":
            return "", [self.overview.resize(side)]
        if self.ablation == "black_image":
            return "", [Image.new("RGB", side)]
        inside = all(0 <= at <= limit for at, limit in zip(point, self.overview.size, strict=True))
        return ("", [self.zoom(point)]) if inside else (NOTES["outside"], [])

    def zoom(self, point: Point) -> Image.Image:
        """The full picture's square around a point of the overview, clipped and stretched."""
        width, height = self.picture.size
        x, y = round(point[0] * width / self.overview.width), round(point[1] * height / self.overview.height)
        left, top = max(0, x - self.offset), max(0, y - self.offset)
        square = self.picture.crop((left, top, min(width, x + self.offset), min(height, y + self.offset)))
        crop = square.resize((self.crop, self.crop))
        if self.dot:
            centre = ((x - left) * self.crop / square.width, (y - top) * self.crop / square.height)
            ImageDraw.Draw(crop).circle(centre, max(1, self.crop / 96), fill="red")
        return crop

    def has_expert(self) -> bool:
        return not self.problems

    def demonstrate(self) -> str | None:
        """Generated scenes have an expert. It looks at the right tag, and perhaps at others.

        It sees the full scene, and so mostly answers with no call. An imitator can only guess
        then, and it is left to RL to find that zooming pays.
        """
        if self.problems:
            return None
        letter = LETTERS[self.right]
        match = f"It matches\n{letter}. {self.options[self.right]}"
        if self.prefill:
            return f"{letter}</answer>"
        if self.turn >= len(self.tour) or not self.has_tool:
            return f"<think>{match}</think>\n<answer>{letter}</answer>"
        tag, known = self.tour[self.turn], f"{match}\n" * (self.turn > 0)
        point = (self.overview.width * at // 4 for at in scenes.PLACES[tag.place])
        return f"<think>{known}I look at the {tag.colour} tag, {tag.place}</think>\n{CALL.format(*point)}"

    def phrases(self) -> list[str]:
        opening, _, closing = CALL.format("x", "y").partition("x, y")
        fixed = [f"The picture is {self.scene} x {self.scene} pixels.\nWhat is printed on the ", " tag?", ", "]
        fixed += ["<think>I look at the ", "\nI look at the ", f"</think>\n{opening}", closing]
        fixed += ["<think>It matches", "</think>\n<answer>"]
        fixed += ["</answer>", "<observation>\n", "\n</observation>", FORCED, SYSTEM, SYSTEM_WITHOUT_TOOL]
        options = [f"\n{letter}. {option}" for letter in "ABCD" for option in scenes.PRINTS]
        tags = [f"{colour} tag, {place}" for colour in scenes.COLOURS for place in scenes.PLACES]
        coordinates = [str(self.scene // 4), str(self.scene * 3 // 4)]
        return [*fixed, *NOTES.values(), *scenes.COLOURS, *options, *tags, *coordinates]
