"""Which thread ends a communicator, and how. The GPU and the communicator are stand-ins with nccl4py's signatures."""

import pytest

from tests.support.programs import members

START = """
        import threading
        from unittest.mock import create_autospec
        from nccl.bindings.nccl import Result
        from nccl.core import Communicator
        from rdzv.handoff import nccl

        def note(call):
            print(call, "by the", "owner" if threading.current_thread() is threading.main_thread() else "other")

        def stuck_in_nccl():
            scope = dict(__name__="nccl.core", held=threading.Lock())
            exec("def allreduce(): held.acquire(); held.acquire()", scope)
            return scope["allreduce"]

        revoked = threading.Event()
        fake = create_autospec(Communicator, instance=True, rank=group.rank, nranks=group.size)
        fake.get_async_error.side_effect = [Result.InProgress, Result.Success]
        fake.revoke.side_effect = lambda: (note("revoke"), revoked.set())
        fake.abort.side_effect = lambda: note("abort")
        fake.destroy.side_effect = lambda: print("destroy")
        Communicator.init = create_autospec(Communicator.init, return_value=fake)
        nccl._gpu = lambda *_: create_autospec(nccl.Device, instance=True)
"""


@pytest.fixture
def run(server, processes):
    def alone(setup, block):
        source = f"""{START}
        {setup}
        with nccl.communicator(group, failure_grace=1) as communicator:
            {block}
        """
        (child,) = members(processes, 1, source, env={"NCCL_SOCKET_IFNAME": "lo"})
        return child.wait(), child.stdout.splitlines(), child.stderr

    return alone


def test_a_block_that_ends_well_destroys_it(run):
    assert run("", "assert fake.get_async_error.call_count == 2") == (0, ["destroy"], "")


def test_an_exception_of_the_program_aborts_it(run):
    code, calls, stderr = run("", "raise KeyError('no such shard')")
    assert (code, calls, stderr.splitlines()[-1]) == (1, ["abort by the owner"], "KeyError: 'no such shard'")


@pytest.mark.parametrize("then", ["pass", "raise ValueError('invalid usage')"])
def test_a_failure_revokes_it_and_only_its_owner_aborts_it(run, then):
    code, calls, stderr = run("", f"group.abort('enough'); revoked.wait(); {then}")
    assert (code, calls) == (1, ["revoke by the other", "abort by the owner"])
    assert "rdzv: revoking NCCL, so the results of its unfinished collectives are undefined" in stderr
    assert stderr.splitlines()[-1].startswith("rdzv.GroupFailed")


def test_a_failure_while_it_is_destroyed_frees_the_owner_and_touches_nothing(run):
    code, calls, stderr = run("fake.destroy.side_effect = lambda: (group.abort('enough'), revoked.wait())", "pass")
    assert (code, calls) == (1, [])
    assert "aborted: enough" in stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("setup", "then", "reason"),
    [
        ("", "stuck_in_nccl()()", "it is stuck in allreduce()"),
        ("fake.abort = stuck_in_nccl()", "revoked.wait()", "it is stuck in allreduce()"),
        ("fake.revoke = stuck_in_nccl()", "input()", "it is stuck in allreduce()"),
        ("fake.revoke.side_effect = OSError('no such symbol')", "input()", "NCCL cannot be revoked (no such symbol)"),
    ],
    ids=["in a call", "in the abort", "in the revoke", "with no revoke"],
)
def test_a_process_that_cannot_be_freed_is_ended_with_the_cause(run, setup, then, reason):
    code, _, stderr = run(setup, f"group.abort('enough'); {then}")
    assert code == 1
    assert stderr.splitlines()[-1].startswith(f"rdzv: ending this process, as {reason}")
    assert stderr.splitlines()[-1].endswith("aborted: enough")
