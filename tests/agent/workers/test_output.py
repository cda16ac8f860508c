"""The workers' output on the agent's console, and their stdin."""

import os
import pty

import pytest

import rdzv
from tests.support.processes import BIN, python
from tests.support.waiting import peek, wait_until


def test_lines_are_prefixed_whole_whatever_their_ending(processes):
    worker = python(r"""
        import os, sys
        for _ in range(300):
            for piece in ("x" * 3000, os.environ["RANK"], "\n"):
                os.write(1, piece.encode())
        os.write(2, b"crlf\r\n10%\r20%\rbinary \xff\nno end")
    """)
    agent = processes.agent("--nproc-per-node", 2, worker=worker)
    assert sorted(agent.succeeds().splitlines()) == [f"[{r}] {'x' * 3000}{r}" for r in (0, 1) for _ in range(300)]
    told = [line for line in agent.stderr.splitlines() if line.startswith("[1]")]
    assert told == ["[1] crlf", "[1] 10%", "[1] 20%", "[1] binary \ufffd", "[1] no end"]


def test_a_stalled_reader_of_the_output_costs_no_lease_and_no_line(server, processes):
    pipeline = f"{BIN}/rdzv run --job job --nnodes 2 --ttl 2 --host a --prefix seq 100000 | (read go < gate; wc -l)"
    os.mkfifo(processes.folder / "gate")
    run = processes.start("sh", "-c", pipeline)
    with rdzv.join("job", size=2, host="b", bench_hosts=True) as peer:
        with pytest.raises(rdzv.Timeout):
            peer.store.get("two leases pass", timeout=4)
        (processes.folder / "gate").write_text("go\n")
    assert run.succeeds().strip() == "100000"


def test_a_stalled_console_loses_neither_the_last_output_nor_the_reason(server, processes):
    worker = "seq 12000 >&2; touch written; echo ValueError: real >&2; exit 1"
    os.mkfifo(processes.folder / "gate")
    run = processes.start(
        "sh", "-c", f"{BIN}/rdzv run --job job --prefix sh -c '{worker}' 2>&1 | (read go < gate; cat)"
    )
    wait_until(lambda: (processes.folder / "written").exists() and peek(server, lambda core: not core.sessions))
    (processes.folder / "gate").write_text("go\n")
    assert (run.succeeds().count("[0] "), "the last line on its stderr: ValueError: real" in run.stdout) == (
        12001,
        True,
    )


def test_the_agent_is_heard_while_nobody_reads_its_stdout(processes):
    worker = python("""
        import os, select, sys, time
        while select.select([], [1], [], 1)[1]:
            os.write(1, b"line\\n" * 100)
        sys.exit(7)
    """)
    run = processes.start("sh", "-c", '"$@" | sleep 600', "sh", BIN / "rdzv", "run", "--prefix", *worker)
    run.expect("^rdzv: job 'local' failed .* exited with code 7", "stderr")


@pytest.mark.parametrize(
    ("start", "rest", "shown"),
    [
        (r"50%%\r", r"100%%\n", b"[0] 50%\r[0] 100%\n"),
        (r"half\r", r"\n", b"[0] half\r\n"),
        ("name? ", r"given\n", b"[0] name? given\n"),
        ("no end", "", b"[0] no end\n"),
    ],
)
def test_the_start_of_a_line_is_shown_without_its_end(processes, start, rest, shown):
    agent = processes.agent(worker=f"printf '{start}'; until [ -e go ]; do sleep 0.01; done; printf '{rest}'")
    agent.expect(r"\[0\] ")
    (processes.folder / "go").touch()
    agent.succeeds()
    assert (processes.folder / "child0.out").read_bytes() == shown


def test_a_line_that_grows_with_no_pause_is_shown(processes):
    processes.agent(worker="while :; do printf .; sleep 0.02; done").expect(r"^\[0\] \.+")


def test_no_line_holds_the_text_of_two_workers(processes):
    worker = """
        after() { until [ -e $1 ]; do sleep 0.01; done; }
        if [ $RANK = 0 ]; then printf one; after second; printf two; after fourth; echo
        else after first; echo other; after third; echo again; fi
    """
    agent = processes.agent("--nproc-per-node", 2, worker=worker)
    for seen, gate in [("one", "first"), ("other", "second"), ("two", "third"), ("again", "fourth")]:
        agent.expect(seen)
        (processes.folder / gate).touch()
    assert agent.succeeds() == "[0] one\n[1] other\n[0] two\n[1] again\n"


def test_long_lines_stay_whole(processes):
    agent = processes.agent("--nproc-per-node", 2, worker=python("import os; print(os.environ['RANK'] * 270_000)"))
    assert sorted(agent.succeeds().splitlines()) == [f"[{rank}] {rank * 270_000}" for rank in "01"]


def test_the_debugger_works_in_a_run_with_one_worker(processes):
    agent = processes.agent(worker=python("answer = 6 * 7; breakpoint()\nprint('went on')"))
    agent.expect(r"\(Pdb\) $")
    agent.tell("p answer")
    agent.expect(r"42\n\[0\] \(Pdb\) $")
    agent.tell("continue")
    assert agent.succeeds().endswith("went on\n")


def test_several_workers_share_a_pipe_or_a_terminal(processes):
    worker = '[ $RANK = 0 ] || { read line; echo "got $line."; }'
    (agent := processes.agent("--nproc-per-node", 2, worker=worker)).tell("piped")
    assert agent.succeeds() == "[1] got piped.\n"

    keyboard, terminal = pty.openpty()
    from_terminal = ("sh", "-c", f'exec "$@" <{os.ttyname(terminal)}', "sh")
    agent = processes.agent("--nproc-per-node", 2, worker=worker, before=from_terminal)
    os.write(keyboard, b"typed\n")
    assert agent.succeeds() == "[1] got typed.\n"
    os.close(keyboard)
    os.close(terminal)


def test_an_agent_runs_with_a_closed_stdin(processes):
    assert (
        processes.agent(worker="cat; echo fine", before=("sh", "-c", 'exec "$@" <&-', "sh")).succeeds() == "[0] fine\n"
    )
