"""The one rule for slow workers, on an invented clock."""

from operator import attrgetter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from sdnet.runs import Workload
from sdnet.scheduler.replicas import Replica
from sdnet.scheduler.timetable import Timetable
from sdnet.threads import InOrder

WORKLOAD = Workload("model", ("unet",), ("unet",), ())


def attempt_on(replica, started, expected):
    return SimpleNamespace(
        replica=replica,
        started=started,
        holding=True,
        stepping=replica.stepping,
        seconds_left=lambda now: abs(expected - (now - started)),
    )


@given(st.lists(st.sampled_from([1, 1.05, 2, 3, 10]), min_size=1, max_size=4), st.integers(0, 20))
def test_every_task_starts_once_and_a_slow_replica_holds_up_nothing(times, more):
    """No replica's speed is known until it has finished a task."""
    real = {Replica(WORKLOAD, {"unet": (str(number),)}): seconds for number, seconds in enumerate(times)}
    now, count, running = 0.0, len(times) + more, []
    waiting = count
    while waiting or running:
        timetable = Timetable(running, now, reserved=True)
        for _ in range(waiting):
            if booking := timetable.book(list(real), attrgetter("seconds")):
                running.append(attempt_on(booking[0], now, booking[1]))
                waiting -= 1
        assert len({attempt.replica for attempt in running}) == len(running) > 0
        first = min(running, key=lambda attempt: attempt.started + real[attempt.replica])
        running.remove(first)
        now, first.replica.seconds = first.started + real[first.replica], real[first.replica]
    best = sorted(seconds * n for seconds in times for n in range(1, count + 1))[count - 1]
    assert now <= max(best, max(times)) + 1.1 * min(times)


def test_a_task_is_repeated_only_where_that_clearly_wins_and_on_other_workers():
    slow, twin, quick = (
        Replica(WORKLOAD, {"unet": (name,)}, seconds) for name, seconds in [("a", 9), ("a", 1), ("b", 1)]
    )
    attempt = attempt_on(slow, 0, 9)

    def overtaker(now, *replicas):
        return Timetable([attempt], now, reserved=True).overtaker(attempt, replicas, attrgetter("seconds"))

    assert overtaker(1, twin, quick) is quick and overtaker(1, twin) is None
    assert overtaker(8, quick) is None
    assert overtaker(12, quick) is quick  # it is long overdue by then


def test_pictures_are_announced_in_order_and_none_is_withheld_after_a_failure():
    heard, results = {}, InOrder()
    for index in (1, 0, 4, 3):
        results.add(index, str(index), heard.__setitem__)
    assert list(heard) == [0, 1]
    results.flush(heard.__setitem__)
    assert list(heard.items()) == [(0, "0"), (1, "1"), (3, "3"), (4, "4")]
