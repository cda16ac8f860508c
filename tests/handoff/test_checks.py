"""What the hand-offs share, with none of their libraries."""

import threading

import pytest

import rdzv
from rdzv.handoff.checks import device_index
from rdzv.handoff.helpers import LibraryThread
from rdzv.handoff.lifetime import tear_down_at_close
from tests.support.programs import members
from tests.support.waiting import PATIENCE, in_background, join_all, on_each, wait_until


def test_a_member_takes_the_gpu_of_its_local_rank(server, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    groups = join_all(2)
    assert [device_index(group, 8) for group in groups] == [0, 1]
    assert device_index(groups[0], 8, chosen=5) == 5
    with pytest.raises(RuntimeError, match="local rank 1 of 2 needs GPU 1, but the process sees 1"):
        device_index(groups[1], 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert device_index(groups[1], 1) == 0
    on_each(groups, rdzv.Group.close)


def test_a_stuck_call_is_left_behind_when_the_group_fails(server):
    groups, entered, never = join_all(2), threading.Event(), threading.Event()
    thread = LibraryThread(groups[0], "a library")
    assert thread.call("start", lambda: 7, PATIENCE) == 7
    with pytest.raises(ZeroDivisionError):
        thread.call("start", lambda: 1 / 0, PATIENCE)
    stuck = in_background(thread.call, "wait", lambda: (entered.set(), never.wait()), PATIENCE)
    assert entered.wait(PATIENCE)
    groups[1].abort("enough")
    for attempt in (stuck, in_background(thread.call, "start", lambda: 7, PATIENCE)):
        with pytest.raises(rdzv.GroupFailed, match="enough"):
            attempt.result(PATIENCE)
    never.set()
    thread.close()
    on_each(groups, rdzv.Group.leave)


def test_a_stuck_call_times_out_and_no_later_call_runs(server):
    with rdzv.join("job", size=1) as group:
        thread, never, ran = LibraryThread(group, "a library"), threading.Event(), []
        for name, function in (("wait", never.wait), ("end", lambda: ran.append(True))):
            with pytest.raises(rdzv.Timeout, match=r"after 0\.05 s in a library's wait"):
                thread.call(name, function, 0.05)
            never.set()
        thread.close()
        wait_until(lambda: "rdzv-a library" not in [each.name for each in threading.enumerate()])
        assert not ran


def test_a_teardown_runs_once_all_are_closing_and_resumes_after_a_timeout(server):
    groups, torn_down = join_all(2), []
    for group in groups:
        tear_down_at_close(group, "library-end", lambda group=group: torn_down.append(group.all_gather(group.rank)))
    with pytest.raises(rdzv.Timeout, match="missing rank 1"):
        groups[0].close(timeout=0.1)
    assert not torn_down
    on_each(groups, rdzv.Group.close)
    assert torn_down == [[0, 1]] * 2


def test_without_oneccl_the_error_says_what_to_install(server, processes):
    (alone,) = members(processes, 1, "from rdzv.handoff import oneccl; oneccl.communicator(group).__enter__()")
    assert alone.wait() == 1
    alone.expect(r"^ModuleNotFoundError: this needs oneCCL.*\[oneccl\] extra", "stderr")
