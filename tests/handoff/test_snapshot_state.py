"""A state as bytes and back, and `Snapshots` with no agent."""

import os
import signal
import socket
import threading

import msgpack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rdzv
from rdzv.handoff.torch import Snapshots
from rdzv.handoff.torch.snapshots.channel import Channel
from rdzv.handoff.torch.snapshots.checkpoints import CheckpointWatch
from rdzv.handoff.torch.snapshots.packing import Meshes, Packed, unpack
from rdzv.handoff.torch.snapshots.schedule import Schedule
from rdzv.handoff.torch.snapshots.sigterm import wait_for_sigterm
from rdzv.handoff.torch.snapshots.state import NamedObjects

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def packed(shared, own=None, statistics=(), filler=0):
    plan = Packed(shared, own, statistics, Meshes())
    content = bytearray([filler]) * plan.size
    for target, source in plan.copies(torch.frombuffer(content, dtype=torch.uint8)):
        target.copy_(source)
    return plan, content


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    tensor = (torch.arange(torch.Size(shape).numel()) % 7).reshape(shape).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    changes = [lambda it: it, torch.conj, lambda it: it.expand(2, *it.shape), lambda it: it[None][..., ::2]]
    return draw(st.sampled_from(changes))(tensor)


@given(st.lists(tensors(), max_size=4), tensors())
def test_any_tensors_come_back_equal_and_keep_no_hold_on_the_slot(shared, own):
    _, content = packed({"all": shared, "text": "é"}, own)
    found, found_own = unpack(content, Meshes())
    content[:] = bytes(len(content))
    assert found["text"] == "é"
    for before, after in zip([*shared, own], [*found["all"], found_own], strict=True):
        assert (before.dtype, before.shape, torch.equal(before, after)) == (after.dtype, after.shape, True)


def test_tied_weights_are_kept_once_and_memory_formats_and_sparse_tensors_stay():
    weight = torch.randn(64, 64, 2, 2).contiguous(memory_format=torch.channels_last)
    plan, content = packed([weight, weight.detach(), torch.eye(3).to_sparse()])
    (first, second, sparse), _ = unpack(content, Meshes())
    assert (first is second, first.stride(), plan.size < 1.1 * weight.nbytes) == (True, weight.stride(), True)
    assert torch.equal(sparse.to_dense(), torch.eye(3))


def test_replicas_have_equal_shared_bytes_whatever_their_statistics_but_not_with_other_weights_or_buffers():
    def shared_bytes(change, filler):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        model.register_buffer("queue", torch.zeros(3, dtype=torch.int8))
        with torch.no_grad():
            change(model)
        objects = NamedObjects({"model": model})
        plan, content = packed(objects.get(), filler, objects.statistics(), filler)
        return content[: plan.shared_bytes]

    first = shared_bytes(lambda model: None, 0)
    assert first == shared_bytes(lambda model: model(torch.randn(4, 3)), 1)
    assert first != shared_bytes(lambda model: model[0].bias.add_(1), 0)
    assert first != shared_bytes(lambda model: model.queue.add_(1), 0)


def test_the_layout_changes_with_the_model_or_the_optimizer_and_not_with_a_step():
    def layout(width=3, dtype=torch.float32, kind=torch.optim.Adam, count=2, steps=0):
        model = torch.nn.Linear(3, width, dtype=dtype)
        optimizer = kind(list(model.parameters())[:count], 0.1)
        for _ in range(steps):
            model(torch.ones(3)).sum().backward()
            optimizer.step()
        objects = NamedObjects({"model": model, "optimizer": optimizer})
        return objects.layout(objects.get(), 0)

    assert layout() == layout(steps=1)
    others = layout(width=4), layout(dtype=torch.float64), layout(kind=torch.optim.SGD), layout(count=1)
    assert len({layout(), *others}) == 5


def test_a_checkpoint_is_told_from_a_look_at_the_optimizer_and_from_another_file(tmp_path):
    weight = torch.nn.Parameter(torch.ones(1))
    watch = CheckpointWatch([optimizer := torch.optim.Adam([weight])])
    torch.save(weight, tmp_path / "weights")
    optimizer.state_dict()
    assert not watch.has_written
    for has_stepped in (False, True):
        watch.reset()
        weight.grad = torch.ones(1) if has_stepped else None
        optimizer.step()
        torch.save([weight, optimizer.state_dict()], tmp_path / "checkpoint")
        assert (watch.has_written, watch.is_of_new_step) == (True, has_stepped)
    assert torch.equal(torch.load(tmp_path / "checkpoint")[0], weight)
    watch.close()


def test_with_no_agent_it_keeps_nothing_and_says_so(server, monkeypatch):
    monkeypatch.setattr("rdzv.handoff.torch.snapshots.snapshots._latest", {})
    with rdzv.join("job", size=1) as group:
        snapshots = Snapshots(group, model=torch.nn.Linear(1, 1), generator=torch.Generator())
        with pytest.raises(RuntimeError, match=r"call restore\(\) before save\(\)"):
            snapshots.save(1)
        with pytest.warns(RuntimeWarning, match="keeps no snapshots, since this is no worker of `rdzv run`"):
            assert snapshots.restore() is None
        snapshots.save(1)
        with pytest.raises(TypeError, match="step must be an integer, not float"):
            snapshots.save(1.0)
        with pytest.raises(RuntimeError, match="called already"):
            snapshots.restore()
        with pytest.raises(TypeError, match="step must have state_dict and load_state_dict"):
            Snapshots(group, step=3)
        with pytest.raises(ValueError, match="every must be at least 1"):
            Snapshots(group, every=0, model=torch.nn.Linear(1, 1))
        with pytest.raises(TypeError, match="name what to keep"):
            Snapshots(group)


@pytest.mark.parametrize("every", [1, 3])
def test_a_rank_does_not_use_a_call_that_another_has_used_for_the_last_round(every):
    """After an outage, one rank may hear of a verdict a call later than the rest."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{(name := os.urandom(12).hex())}")
        listener.listen()
        schedule = Schedule(channel := Channel(f"@{name}"), 60)
        with listener.accept()[0] as agent, channel._socket:
            last, interval, due = 1 + every, 5, []
            agent.send(msgpack.packb(["verdict", None, last + interval, interval]))
            for step in range(1 + 3 * every):
                schedule.note_call(step)
                due += [schedule.call] * schedule.is_due(every)
    assert due == [last + every, last + 2 * every]


def test_a_worker_stays_at_a_planned_stop_until_its_own_handler_has_run():
    came, late = [], threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM])
    before = signal.signal(signal.SIGTERM, handler := lambda number, _: came.append(number))
    try:
        wait_for_sigterm(late.start)
        assert (came, signal.getsignal(signal.SIGTERM)) == ([signal.SIGTERM], handler)
    finally:
        late.join()
        signal.signal(signal.SIGTERM, before)
