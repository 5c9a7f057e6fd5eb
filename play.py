"""Play a task, and show it as a model will meet it: each prompt, the reply, and how it was scored.

    python play.py --task points24                                   the task's expert plays
    python play.py --task my_task.py:Mine --player keyboard          you play; \\ continues a line
    python play.py --task points24 --player gpt-4o --episodes 200    a model at OPENAI_BASE_URL plays

Pictures are saved in --out, or else in a temporary folder. --model nano shows nano's form of a task.
It needs no torch, and an error in the task comes with its whole traceback.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envs import Observation, Task, UserError
from envs.common import validation
from envs.data import tools
from gtr_turbo import cli, corrector, folders, problems, settings
from gtr_turbo.cli import fail, printable, say
from gtr_turbo.config import Config
from gtr_turbo.metrics import summarise, verdicts, wilson
from gtr_turbo.records import Episode, Row, Turn

Player = Callable[[list[Observation], list[str]], str | None]  # an episode so far -> the next reply, or None to stop
Trace = list[tuple[Observation, float]]  # each observation, and the reward that came with it
OF_TOKENS = ("reply_tokens", "thought_tokens", "distinct_thoughts")  # metrics that need a tokenizer


def show(label: str, text: str) -> None:
    if text:
        print(f"{label:9}" + printable(text).replace("\n", "\n" + " " * 9), flush=True)


def show_prompt(seen: Observation, stem: Path, label: str = "prompt") -> None:
    for schema in seen.tools:
        show("tool", json.dumps(schema["function"], ensure_ascii=False))
    for number, result in enumerate(seen.results, 1):
        show_prompt(result, stem.with_name(f"{stem.name}-{number}"), "result")
    if not seen.results:
        text = seen.preface
        for number, picture in enumerate(seen.pictures, 1):
            picture.save(path := stem.with_name(f"{stem.name}-{number}.png"))
            text += f"[{picture.width} x {picture.height} picture: {path}]"
            text += "".join(seen.between[number - 1 : number])
        show(label, text + seen.text)
    show("prefill", seen.prefill)


def keyboard(observations: list[Observation], replies: list[str]) -> str | None:
    lines = []
    try:
        while (line := input("> " * sys.stdin.isatty())).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return None
    return "\n".join([*lines, line])


def remote(task: Task, cfg: Config) -> Player:
    """A model at an endpoint. It sees what ours would: the whole conversation, or only the last observation."""
    model = corrector.Remote(cfg.player, cfg.temperature, cfg.corrector_timeout * 10)

    def reply(observations: list[Observation], replies: list[str]) -> str:
        first = observations[0 if task.conversation else -1]
        system = tools.plain_system(first.system or task.system, first.tools)
        messages: list[Any] = [{"role": "system", "content": system}] if system else []
        for seen, said in zip(observations[:-1], replies, strict=True) if task.conversation else []:
            messages.append({"role": "user", "content": corrector.content(seen.parts())})
            messages.append({"role": "assistant", "content": seen.prefill + said})
        last = observations[-1]
        asked = [f"\nBegin your reply with: {last.prefill}"] if last.prefill else []  # chat APIs take no prefill
        messages.append({"role": "user", "content": corrector.content([*last.parts(), *asked])})
        try:
            answer = model.complete(messages).choices[0].message.content
        except corrector.BAD_ANSWERS:
            raise UserError(f"the player {cfg.player} does not answer with a chat completion") from None
        return validation.text(answer or "").removeprefix(last.prefill)

    return reply


def choose_player(name: str, task: Task, cfg: Config) -> Player:
    if name != "expert":
        return keyboard if name == "keyboard" else remote(task, cfg)
    if not task.has_expert():
        raise UserError(f"the task {cfg.task} has no expert; give --player keyboard, or a model's name")
    return lambda observations, replies: validation.expert_reply(task)


def play(task: Task, player: Player, episode: Episode, folder: Path) -> Trace:
    """Play one episode aloud, and fill it in. If the player stops, it has no `end`."""
    first, episode.info = validation.begin(task, episode.seed, episode.options)
    trace = [(first, 0.0)]
    show("system", first.system or task.system)
    for depth in range(1, task.max_turns + 1):
        print(f"--- turn {depth}")
        show_prompt(trace[-1][0], folder / f"{episode.index + 1}-{depth}")
        reply = player([seen for seen, _ in trace], [turn.text for turn in episode.turns])
        if reply is None:
            show("stopped", "the player has no reply")
            break

        played = validation.play(task, reply)
        show("reply", reply)
        show("thought", reply[slice(*played.thought)])
        if played.observation.results:
            for call in tools.read_calls(reply)[1]:
                show("call", json.dumps(call, ensure_ascii=False) if call else "malformed")
        else:
            show("action", "none: the reply does not parse" if played.action is None else played.action)
        show("reward", f"{played.reward:g}")
        for label, named in (("checks", played.checks), ("scores", played.info.get("scores"))):
            show(label, ", ".join(f"{name} {value}" for name, value in (named or {}).items()))

        turn = Turn(0, 0, action=played.action, reward=played.reward, checks=played.checks, text=reply)
        episode.rows.append(Row([], [], [turn]))
        trace.append((played.observation, played.reward))
        episode.note(played.info)
        if played.terminated or played.truncated or depth == task.max_turns:
            episode.end = "done" if played.terminated else "truncated"
            show("scoring", "\n".join(task.explain() if played.terminated else []))
            show(episode.end, "no success is reported" if episode.success is None else f"success {episode.success:g}")
            break
    return trace


def repeats(task: Task, episode: Episode, trace: Trace) -> bool:
    """Whether the same seed and replies give the same episode again. GRPO's groups, and resuming, rely on that."""
    if validation.start(task, episode.seed, episode.options) != trace[0][0]:
        return False
    again = (validation.play(task, turn.text) for turn in episode.turns)
    return all((played.observation, played.reward) == step for played, step in zip(again, trace[1:], strict=True))


def new_folder(out: str) -> Path:
    try:
        folder = Path(out or tempfile.mkdtemp(prefix="play-"))
        folders.check_new(folder)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:  # a task's own OSError keeps its traceback
        raise UserError(f"cannot write to --out {out}: {error.strerror}") from None
    return folder


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("play", given)
    if given.get("model", "nano") != "nano" and not cfg.player:
        advice = "rollout.py evaluates it; to see its task, add --player expert or keyboard"
        raise UserError(f"play.py cannot run the model {given['model']}: {advice}")
    task, other = cfg.make_env(cfg.train), cfg.make_env(cfg.train)
    name = cfg.player or ("expert" if task.has_expert() else "keyboard")
    player = choose_player(name, task, cfg)
    folder = new_folder(cfg.out)

    episodes, fixed = [], True
    for episode in problems.for_script(task, cfg):  # what rollout.py plays with the same flags
        problem = f", problem {episode.options['problem'] + 1}" if task.problems else ""
        print(f"\n=== episode {episode.index + 1}{problem}, played by {name}")
        trace = play(task, player, episode, folder)
        fixed = fixed and (episode.index >= 3 or repeats(other, episode, trace))
        if episode.end:
            episodes.append(episode)
        elif player is keyboard:
            break

    print()
    if not fixed:
        say("warning: the same seed and replies gave another episode; draw all that is random from reset's seed")
    if not episodes:
        return {"player": name, "episodes": 0}
    say(f"{name}: {verdicts(episodes)[0]}")
    summary = {key: x for key, x in summarise(episodes).items() if key not in OF_TOKENS}
    if summary["success"] is not None:
        summary["interval"] = wilson(summary["success"], len(episodes))
    return {"player": name, **summary, "out": str(folder)}


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        print(json.dumps(main(cli.flags("play", __doc__))))
    except BrokenPipeError:  # as under `| head`
        sys.exit(0)
    except UserError as error:
        fail(f"error: {error}")
