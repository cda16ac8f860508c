"""Every later version must open what each earlier one has written."""

import shutil
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import rdzv
import rendezvous
from rdzv.protocol.messages import Policy
from rendezvous.journal.storage import FORMAT_VERSION
from tests.journal.formats.write import LARGE, secret
from tests.support.wire import Wire, frame, join_arguments


def call(wire, *request):
    wire.socket.sendall(frame(*request))
    return next(message[2] for message in iter(wire.read, None) if message[0] == request[0])


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_folder_of_this_format_opens_whole(tmp_path, version):
    folder = shutil.copytree(Path(__file__).parent / "formats" / str(version), tmp_path / "state")
    with ExitStack() as stack:
        server = stack.enter_context(rendezvous.serve(state_dir=folder))

        def resumed(job, name, **fields):
            wire = stack.enter_context(Wire(server.port))
            return wire.greet(job=job, session=secret(name), attempt=2, resume=True, **fields)

        store = stack.enter_context(rdzv.Store("keys", endpoint=server.endpoint))
        assert call(resumed("keys", "keys"), 25, 0, "add", [0, "count", 1]) == 21  # a retry
        assert store.multi_get(store.keys()) == [b"21", b"value", LARGE]
        assert [store.queue_pop("queue") for _ in range(2)] == [b"first", b"second"]

        with rdzv.join("finished", size=1, endpoint=server.endpoint) as group:
            assert group.generation == 2
        (ending,) = call(resumed("failed", "failed0"), 9, 0, "history", [])
        assert (ending[2]["rank"], ending[2]["reason"], ending[2]["detail"]) == (1, "bad batch", "traceback")

        first, second = resumed("running", "running0"), resumed("running", "running1")
        assert call(first, 4, 1, "collective", [1, "all_gather", 0, False, [b""]]) == [LARGE, LARGE]  # a retry
        assert call(second, 9, 0, "barrier", [1, "half", []]) is None
        assert call(second, 10, 0, "get", [1, "own"]) == b"of the generation"
        assert call(second, 11, 0, "pmi", [1, 1, 0, b"cmd=get key=k"]).endswith(b"value=v\n")
        assert [member[:2] for member in call(second, 12, 0, "members", [1])] == [[0, "m0"], [1, "m1"]]
        assert call(resumed("running", "worker", workers_of=1), 9, 0, "get", [0, "child"]) == b"of the workers"

        with Wire(server.port) as late:
            late.socket.sendall(late.opening(job="keys", session=secret("departed")))
            assert late.read() is None
        if version < 2:
            return

        assert call(resumed("appended", "log"), 9, 0, "get", [0, "log"]) == 2 * LARGE + b"end"
        late = stack.enter_context(Wire(server.port)).greet(job="aborted")
        launch = join_arguments(2, "m1", policy=Policy(), launch=["node1", "id", "sum", False, 0, False])
        assert "too late" in call(late, 1, 0, "join", launch)[1]
        assert call(resumed("aborted", "agent"), 9, 0, "join", join_arguments(2, "m0"))[1].endswith(30 * "wrong data")

        agent = resumed("benched", "host0")
        status = call(agent, 20, 0, "status", ["job", False, 0, 10])
        assert [(each["host"], each["state"]) for each in status["standing"]] == [
            ("node9", "cordoned"),
            ("node1", "benched"),
        ]
        assert (status["planned_stop"]["after_step"], status["failures"]) == (1, 2)
        assert [each["host"] for each in status["generations"][-1]["hosts"]] == ["node0", "node1"]
        assert call(agent, 21, 0, "should_stop", [3, 0, 2]) is True
        if version < 3:
            assert (status["lost"]["failures"] > 0, status["lost"]["hangs"], status["steps_redone"]) == (
                True,
                None,
                None,
            )
            return

        assert (status["step"], status["steps_redone"], status["generations"][-1]["last_step"]) == (34, 5, 24)
        assert ending[2]["symptom"] == "lost_peer"
        stack.enter_context(Wire(server.port)).greet(job="benched").call("abort_job", "")
        outcome = call(agent, 22, 0, "status", ["job", False, 0, 10])["outcome"]
        assert outcome["reason"].endswith(
            "the first failure, in generation 1: rank 1 ('m1' on node1) failed: bad memory"
        )
        status = call(resumed("deserted", "agent1"), 9, 0, "status", ["job", False, 0, 10])
        assert (status["step"], status["about"]["script"]) == (24, "train.py")
        refusal = call(resumed("deserted", "agent0"), 9, 0, "join", join_arguments(2, "m0"))[1]
        assert "from a checkpoint): host node1 ('m1', node rank 1) left" in refusal


def test_an_older_folder_is_marked_with_this_format_at_the_first_write(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "formats" / "1", tmp_path / "state")
    with rendezvous.serve(state_dir=folder) as server, rdzv.Store("keys", endpoint=server.endpoint) as store:
        store.append("text", "more")
    with closing(sqlite3.connect(folder / "state.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)


def test_a_folder_with_replies_for_a_member_that_had_gone_opens_whole(tmp_path, caplog):
    """Format 1 wrote this folder, and could not open it.

    In job `departed`, rank 0 arrived in a barrier, a collective and the exit barrier, and said goodbye. After a
    restart, rank 1 completed the first two. In job `spare-left`, both members have failed, and the spare never returns.
    """
    folder = shutil.copytree(Path(__file__).parent / "formats" / "1-orphans", tmp_path / "state")
    for attempt in (3, 4):
        with rendezvous.serve(state_dir=folder) as server, Wire(server.port) as wire:
            wire.greet(job="departed", session=secret("b"), attempt=attempt, resume=True)
            assert call(wire, 5, 1, "barrier", [1, "x", []]) is None  # a retry
            assert call(wire, 6, 2, "collective", [1, "all_gather", 0, False, [b""]]) == [LARGE, LARGE]
            assert call(wire, 7, 0, "get", [1, "own"]) == b"of the generation"
            for job, value in [("keys", b"value"), ("spare-left", b"kept")]:
                with rdzv.Store(job, endpoint=server.endpoint) as store:
                    assert store.get("key") == value
            if attempt == 4:
                assert call(wire, 8, 0, "close", [1]) is None
                with rdzv.join("spare-left", size=1, endpoint=server.endpoint) as group:
                    assert (group.generation, group.restarts) == (2, 0)
    assert "aside" not in caplog.text
