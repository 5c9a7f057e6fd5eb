import contextlib
from types import SimpleNamespace

import pytest
from PIL import Image

from gtr_turbo import config, metrics
from gtr_turbo.records import Episode, Picture, Row, Turn, png_base64


@pytest.mark.quick
def test_wilsons_interval():
    assert metrics.wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe (1998), example 1
    assert metrics.wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.quick
def test_malformed_replies_are_not_distinct_thoughts():
    replies = [(5, "a"), (5, "b"), (6, "a"), (7, None), (8, None)]  # a thought of one token, and its action
    rows = [Row([1, token], [], [Turn(1, 2, (0, 1), action=action)]) for token, action in replies]
    summary = metrics.summarise([Episode(0, 0, 0, 0, rows, end="done")])
    assert (summary["distinct_thoughts"], summary["format_rate"]) == (2 / 5, 3 / 5)


def test_samples_lead_with_the_commonest_failure_and_show_each_problem_once():
    def episode(i):
        turn = Turn(0, 0, action="a", text=str(i), checks={"read": i not in (1, 9)})
        return Episode(i, i // 8, 0, 0, [Row([], [], [turn])], end="done", success=i in (5, 30))

    shown = metrics.samples([episode(i) for i in range(40)])
    assert [sample["turns"][0]["tokens"] for sample in shown] == [["0"], ["1"], ["8"], ["5"]]
    assert shown[0]["diagnosis"] == "ended by the task (as in 36 of 40 episodes)"
    assert shown[1]["diagnosis"] == "ended by the task; read failed (as in 2 of 40 episodes)"


def test_a_sample_has_the_picture_on_which_a_turn_limit_ended_it_or_the_error():
    red, blue = (Picture(Image.new("RGB", (4, 4), colour)) for colour in ("red", "blue"))
    rows = [Row([1], [red], [Turn(0, 1, pictures=1, cut=True)])]
    limited = Episode(0, 0, 0, 0, rows, end="truncated", last=Row([1], [blue]))
    first, second = metrics.samples([limited, Episode(1, 1, 1, end="error", info={"error": "boom"})])
    assert (first["turns"][0]["picture"], first["picture"]) == (png_base64(red.image), png_base64(blue.image))
    assert first["diagnosis"].startswith("ended by the turn limit; a reply ran out of tokens; a reply did not parse")
    assert (second["info"], second["turns"]) == ({"error": "boom"}, [])


def test_a_crash_shows_as_failed_in_wandb(tmp_path):
    dashboards, codes = metrics.Dashboards(config.Config()), []
    dashboards.wandb = SimpleNamespace(finish=lambda exit_code=0: codes.append(exit_code))
    with pytest.raises(ZeroDivisionError), contextlib.closing(dashboards):
        raise ZeroDivisionError
    dashboards.close()
    assert codes == [1, 0]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, None),
        ({"distinct_thoughts": 0.3}, "collapsing; since iteration 1: distinct_thoughts 80% -> 30%"),
        ({"checks": {"cards_read": 0.4}}, "cards_read 90% -> 40%"),
        ({"checks": {"rare": 0.0}}, None),
        ({"corrector_skipped": 6}, "no usable answer for 6 turns"),
        ({"logprob_gap": 0.5}, "drifted apart"),
        ({"iteration": 0, "success": 0.04}, "less than 5%"),
    ],
)
def test_warnings(change, warning):
    first = {
        "iteration": 1,
        "episodes": 5,
        "turns": 2,
        "logprob_gap": 1e-5,
        "skipped_steps": 0,
        "distinct_thoughts": 0.8,
        "format_rate": 1,
    }
    first["checks"] = {"cards_read": 0.9, "rare": 0.01}
    said = list(metrics.warnings([{}, first, first | change], config.Config(), 0.01))
    assert said == [] if warning is None else warning in said[0]


def played(index, success, reward=1.0, end="done", **info):
    rows = [Row([1, 2], [], [Turn(1, 2, action="a", reward=reward)])] if end != "error" else []
    return Episode(index, index, index, 0, rows, end=end, success=success, info=info)


def test_what_does_not_apply_is_left_out_of_a_mean():
    episodes = [
        played(0, 1.0, 3.0, scores={"f1": 0.9, "never": None}, kind="a"),
        played(1, None, 0.0, scores={"f1": None, "never": None}, kind="a", unscored=True),
        played(2, 0.0, end="error", kind="b"),
    ]
    summary = metrics.summarise(episodes)
    assert (summary["success"], summary["return"], summary["scores"]) == (0.5, 1.5, {"f1": 0.45})
    assert summary["by_kind"] == {"a": 1, "b": 0} and metrics.outcomes(episodes) == {"0": 1, "2": 0}


def test_a_task_with_no_notion_of_success_reports_none():
    episodes = [played(0, None, 3.0, kind="a"), played(1, 0.0, end="error")]
    summary = metrics.summarise(episodes)
    assert summary["success"] is None and not summary["by_kind"] and not metrics.outcomes(episodes)
    assert metrics.verdicts(episodes) == ["return 1.5 over 2 episodes"]
