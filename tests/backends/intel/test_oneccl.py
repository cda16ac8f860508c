import signal

import pytest

from tests.support.processes import ROOT
from tests.support.programs import members


def two_ranks(processes, source):
    prelude = "import ml_dtypes, numpy as np, pytest\nfrom rdzv.handoff import oneccl\n"
    indented = source.replace("\n        ", "\n    ")
    return members(processes, 2, f"{prelude}with oneccl.communicator(group) as ccl:{indented}")


def test_the_example_reduces_on_two_ranks(processes):
    agent = processes.agent("--nproc-per-node=2", "--max-restarts=0", worker=[ROOT / "examples/oneccl_allreduce.py"])
    lines = sorted(line for line in agent.succeeds().splitlines() if "the sum" in line)
    assert lines == [f"[{rank}] rank {rank} of 2: the sum is [3.0, 3.0, 3.0]" for rank in range(2)]


def test_every_type_of_the_table_works_in_every_collective(server, processes):
    source = """
        both = np.array([[[1, 5], [3, 2]], [[4, 2], [3, 7]]])
        for name in oneccl.DATA_TYPES:
            own = both[rank].astype(name)
            for op in oneccl.REDUCTIONS:
                reduced = ccl.all_reduce(own, op)
                assert reduced.dtype == name and (reduced == getattr(np, op)(both, axis=0)).all(), (name, op, reduced)
            assert (ccl.broadcast(own, src=1) == both[1]).all(), name
            assert (ccl.all_gather(own) == both).all(), name
            print(name, end=" ")
    """
    for rank in two_ranks(processes, source):
        assert "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16" in rank.succeeds()


def test_odd_arrays_work_and_other_types_are_refused_by_name(server, processes):
    source = """
        assert ccl.all_reduce(np.arange(6).reshape(2, 3).T).tolist() == [[0, 6], [2, 8], [4, 10]]
        assert ccl.all_reduce(np.array([1, 256], ">i4"), " SUM ").tolist() == [2, 512]
        assert ccl.all_reduce(1.5) == 3 and ccl.all_gather(np.empty(0)).shape == (2, 0)
        for name in {np.dtype(code).name for code in np.typecodes["All"]} - set(oneccl.DATA_TYPES):
            with pytest.raises(TypeError, match=f"no type for {name}.*: convert to one of int8, "):
                ccl.all_reduce(np.zeros(1, name))
            print(name, end=" ")
        with pytest.raises(ValueError, match="op must be one of sum"):
            ccl.all_reduce(1, "mean")
        with pytest.raises(ValueError, match="src must be a rank"):
            ccl.broadcast(1, src=2)
    """
    for rank in two_ranks(processes, source):
        assert {"int16", "bool", "complex64"} <= set(rank.succeeds().split())


def test_a_generation_may_have_one_communicator_after_another(server, processes):
    source = """
        import pytest
        from rdzv.handoff import oneccl
        for _ in range(2):
            with oneccl.communicator(group) as ccl:
                print("sum", ccl.all_reduce(1))
        with pytest.raises(RuntimeError, match="was ended"):
            ccl.all_reduce(1)
        with pytest.raises(RuntimeError, match="only one generation"), oneccl.communicator(group.rejoin()):
            pass
    """
    for rank in members(processes, 2, source):
        assert rank.succeeds().count("sum 2") == 2


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("all_reduce(1)", "GroupFailed: .* rank 1 .* died"),
        ("all_reduce(1, timeout=0.5)", "Timeout: .* oneCCL's AllReduce"),
    ],
)
def test_a_collective_does_not_wait_for_a_dead_or_absent_peer(server, processes, call, error):
    source = f"""
        print("sum", ccl.all_reduce(1))
        input() if rank else ccl.{call}
    """
    first, second = two_ranks(processes, source)
    second.expect("sum 2")
    if "died" in error:
        second.signal(signal.SIGKILL)
    assert first.wait() == 1
    first.expect(f"^rdzv.{error}", "stderr")
