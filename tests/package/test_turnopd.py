"""TurnOPD's two controllers, by hand."""

import dataclasses

import pytest

from gtr_turbo import config, turnopd
from gtr_turbo.records import Episode, Row
from gtr_turbo.turnopd import Depth

TURNOPD = config.Config(schedule="turnopd", iterations=101)
KL, SURVIVORS, ENDS = [0.4, 0.3, 0.2, 0.1, 0.1, 0.1], [16, 16, 12, 8, 4, 4], [2, 2, 3, 3, 3, 4, 4, 4, 6, 6]


def episode(*replies, kl=0.0, success=0.0):
    rows = [Row([]) for _ in replies]
    for row, ids in zip(rows, replies, strict=True):
        row.reply(ids, kl=kl, token_kl=[kl] * len(ids))
    return Episode(0, 0, 0, 0, rows, success=success)


@pytest.mark.quick
def test_the_worked_example_of_the_depth_controller():
    assert (turnopd.effective_depth(KL, SURVIVORS), turnopd.coverage_depth(ENDS, 0)) == (1, 4)
    depth = Depth(10.0).probed(KL, SURVIVORS, ENDS)
    assert depth.average == pytest.approx(8.2) and depth.cap(TURNOPD, 4, 50) == 9


def test_the_controllers_edges():
    assert Depth().probed(KL, SURVIVORS, ENDS) == Depth(4, 4)  # the first probe sets Hbar
    assert Depth(10.0, 7).probed(KL, SURVIVORS, ENDS[:7]).coverage == 7  # too few successes
    assert [turnopd.coverage_depth(list(range(n)), 0) for n in (8, 10, 15)] == [6, 7, 11]
    assert turnopd.effective_depth([0.1, 0.1], [4, 4]) == 1  # a half rounds up
    assert turnopd.effective_depth([-5, 0, 1], [4, 4, 4]) == 2 and turnopd.effective_depth([0, 0], [4, 4]) == 0
    assert [Depth(h).cap(TURNOPD, 4, 12) for h in (0.0, 2.5, 30.0)] == [2, 4, 12]
    assert [i for i in range(1, 25) if Depth(3.0).cap(TURNOPD, i, 50) == 50] == [1, 2, 3, 8, 16, 24]
    batch = [episode([1], [2], [3], kl=0.1, success=1.0)] * 8
    assert [Depth(12.0).after(batch, TURNOPD, i).average for i in (7, 8)] == pytest.approx([12, 0.7 * 12 + 0.3 * 2])


def test_the_schedules_and_each_half_alone():
    def schedule(**changes):
        cfg = dataclasses.replace(TURNOPD, **changes)
        return [(Depth(3.0).cap(cfg, i, 10), turnopd.blend(cfg, i)) for i in (1, 6, 51, 101)]

    assert schedule() == [(10, 0), (4, 0.05), (4, 0.5), (4, 1)]
    assert schedule(turn_weights=False) == [(10, 0), (4, 0), (4, 0), (4, 0)]
    assert schedule(depth_control=False) == [(10, 0), (10, 0.05), (10, 0.5), (10, 1)]
    assert schedule(schedule="vanilla") == [(10, 0)] * 4
    assert schedule(schedule="tcod") == [(1, 0), (2, 0), (9, 0), (10, 0)]


@pytest.mark.parametrize("batch", [[episode([0] * 30, [0] * 10)], [episode([0] * 12), episode([0] * 18, [0] * 10)]])
def test_the_worked_example_of_the_turn_weights(batch):
    turnopd.weigh_turns(batch, 0.5)
    assert [turn.weight for turn in batch[-1].turns] == pytest.approx([0.0208333, 0.0375], abs=1e-7)


def test_the_profile_by_turn_by_hand():
    batch = [episode([1], [2, 2], [1], [1], kl=0.2), episode([1, 1, 1], [2, 2], kl=0.6)]
    found = turnopd.summarise(batch, Depth())
    assert found["teacher_kl"] == pytest.approx(0.4) and found["late_repeats"] == pytest.approx(2 / 3)
    assert found["by_turn"] == {
        "kl": pytest.approx([0.5, 0.4, 0.2, 0.2]),
        "survivors": [2, 2, 1, 1],
        "loss_share": pytest.approx([0.5, 0.4, 0.05, 0.05]),
        "repeats": [0, 0, 1, 1],
    }
