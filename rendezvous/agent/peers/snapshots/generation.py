"""One generation's snapshots on one host: the restore, and then round after round.

core/jobs/snapshots/rounds.py says why there are rounds.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, TypeVar

import rdzv
from rdzv.protocol.messages import REASON_LENGTH_MAX
from rdzv.protocol.snapshots import CALLS_MAX, Choice, Held, Holder, Mark, Offer, Report, Saved, Verdict
from rdzv.session.arguments import clipped
from rdzv.session.masking import masked
from rendezvous.agent.console import Console
from rendezvous.agent.peers.snapshots.memory import NoRoom, Slot, Snapshot, SnapshotMemory
from rendezvous.agent.peers.snapshots.port import WorkerChannel
from rendezvous.agent.peers.snapshots.transfer import Transfers
from rendezvous.agent.session import AgentSession

T = TypeVar("T")

_TIME_SHARE = 0.02  # that saving may take
_COPY_MARGIN = 1.25
_RETRY_SECONDS = 30.0  # Until then, a partner that was out of reach holds up no round.
_ROOM_SECONDS = 1.0


class _Off(Exception):
    """This host cannot go on with snapshots, and so no host can."""


class _Taken(NamedTuple):
    saved: Saved
    is_copied: bool
    copy_seconds: float


class GenerationSnapshots:
    """`offer` says what the agent holds, for a world of that size. `said` has what needs saying only once."""

    def __init__(
        self,
        session: AgentSession,
        memory: SnapshotMemory,
        transfers: Transfers,
        offer: Callable[[int], Awaitable[Offer]],
        console: Console,
        said: set[str],
    ) -> None:
        self._session, self._memory, self._transfers, self._offer = session, memory, transfers, offer
        self._console, self._said = console, said
        self._group, self.number = session.group, session.group.generation
        self._host = session.options.config.member_spec.host
        self._workers: dict[int, WorkerChannel] = {}
        self._inboxes = {rank: asyncio.Queue[list[Any]]() for rank in self._group.worker_ranks}
        self._running: asyncio.Task[None] | None = None
        self._verdict = Verdict()
        self._kept: Mark | None = None  # the latest snapshot that is whole everywhere
        self._partner: Holder | None = None
        self._retry_at = self._room_checked_at = -math.inf
        self.step: int | None = None  # the last that a worker has reached

    def add(self, channel: WorkerChannel, rank: int, *request: object) -> None:
        if rank not in self._inboxes:
            channel.send("off", f"this agent has no rank {rank}")
            channel.close()
        elif rank in self._workers:  # What it trains would be missing from the snapshots.
            channel.send("off", "an earlier process of this worker has had them")
            channel.close()
            self._outdate(CALLS_MAX)
            self._inboxes[rank].put_nowait(["off", "a second process of that worker has asked for snapshots"])
        else:
            self._workers[rank], channel.on_message = channel, lambda _, message: self._on_message(rank, message)
            self._inboxes[rank].put_nowait(["restore", *request])
            self._running = self._running or self._console.in_background(self._run(), "keeping snapshots")

    async def close(self) -> None:
        for channel in self._workers.values():
            channel.read()  # A worker's last words may be that its snapshot is whole.
        if self._running is not None:
            await asyncio.sleep(0)
            self._running.cancel()
            await asyncio.wait([self._running])

    def _on_message(self, rank: int, message: list[Any]) -> None:
        match message:
            case ["step", int(step)]:
                self.step = step
            case ["outdated", int(call)]:
                self._outdate(call)
            case _:
                self._inboxes[rank].put_nowait(message)

    def _outdate(self, call: int, refusal: str = "") -> None:
        self._memory.floor = max(self._memory.floor, floor := Mark(self.number, call))
        self._session.outdate_snapshots(floor, refusal)

    async def _run(self) -> None:
        """If it ends for another reason than the generation's end, the workers go on without snapshots."""
        try:
            try:
                await self._restore()
                while not self._verdict.trouble:
                    await self._round()
            except _Off as off:
                trouble = clipped(masked(str(off)), REASON_LENGTH_MAX)
                self._turn_off(trouble)
                await self._session.ask_for_verdict(self.number, Report(self._verdict, trouble=trouble))
        except rdzv.Error as error:
            if self._session.ending is None:
                self._turn_off(str(error))
        finally:
            self._transfers.hang_up()
            self._dismiss_workers()

    def _dismiss_workers(self) -> None:
        for channel in self._workers.values():
            channel.send("off", "")
            channel.close()

    def _turn_off(self, trouble: str) -> None:
        self._say_once("off", f"snapshots are off, so a restart begins at the last checkpoint: {trouble}")
        self._memory.keep_only(None)
        self._outdate(CALLS_MAX)
        self._dismiss_workers()

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._console.say(text)

    async def _expect(self, rank: int, kind: str) -> list[Any]:
        found, *rest = await self._inboxes[rank].get()
        if found != kind:
            raise _Off(
                f"rank {rank} on {self._host}: {rest[0] if found == 'off' else f'it said {found!r} out of turn'}"
            )
        return rest

    # The restore

    async def _restore(self) -> None:
        ranks, memory = self._group.worker_ranks, self._memory
        requests = await _all(self._expect(rank, "restore") for rank in ranks)
        checkpoint_step = max((step for _, step in requests if step is not None), default=None)
        offer = await self._offer(self._group.world_size)
        offer = offer._replace(layouts=[layout for layout, _ in requests], checkpoint_step=checkpoint_step)
        choice = await self._session.ask_for_choice(self.number, offer)
        self._partner, self._kept = choice.partner, None if choice.refusal else choice.mark
        memory.belong_to(choice.run)
        memory.keep_only(self._kept)
        for place, rank in enumerate(ranks):
            await self._hand_over(rank, choice, place)
        ((step, refusal), *_) = await _all(self._expect(rank, "resumed") for rank in ranks)
        if refusal:
            self._kept = None
            memory.keep_only(None)
            self._outdate(0, refusal)
            self._console.say(f"the workers get no snapshot: {refusal}")
        else:
            self.step = step if self.step is None else self.step
            self._console.say(f"the workers resume from the snapshot of step {step}")

    async def _hand_over(self, rank: int, choice: Choice, place: int) -> None:
        refusal, slot, source = choice.refusal, None, rank % choice.world_size
        for holder in () if refusal else choice.holders[place]:
            try:
                slot = self._memory.find(source, choice.mark) or await self._transfers.get(holder, source, choice.mark)
                break
            except OSError as error:
                refusal = f"{self._host} cannot get that of rank {source} from {_describe(holder, error)}"
        if slot is None or slot.snapshot is None:
            self._workers[rank].send("none", clipped(refusal, REASON_LENGTH_MAX))
        else:
            held, size, _ = slot.snapshot
            self._workers[rank].send("found", held.step, size, source == rank, descriptor=slot.file.fileno())

    # The rounds

    async def _round(self) -> None:
        partner = self._partner
        taken = await _all(self._take(rank, partner) for rank in self._group.worker_ranks)
        saved = [each.saved for each in taken]
        first, last = min(each.call * each.is_whole for each in saved), max(each.call for each in saved)
        if first == last and len(steps := {each.step for each in saved}) > 1:
            raise _Off(f"the ranks have called save with different steps, {min(steps)} and {max(steps)}")
        copy_seconds = max(each.copy_seconds for each in taken) * _COPY_MARGIN
        calls = max(max(each.seconds / _TIME_SHARE, copy_seconds) / max(each.pace, 1e-6) for each in saved)
        facts = partner.name if partner else "", all(each.is_copied for each in taken), saved[0].is_for_stop
        report = Report(self._verdict, first, last, saved[0].step, max(math.ceil(calls), 1), *facts)
        self._verdict, self._partner = await self._session.ask_for_verdict(self.number, report)
        if self._verdict.trouble:
            return self._turn_off(self._verdict.trouble)
        if (safe := self._verdict.safe) is not None:
            self._kept = safe
            self._memory.outdate(safe)
        self._check_room()
        for channel in self._workers.values():
            channel.send("verdict", safe and safe.call, self._verdict.due, self._verdict.interval)
        return None

    def _check_room(self) -> None:
        if time.monotonic() >= self._room_checked_at + _ROOM_SECONDS:
            self._room_checked_at = time.monotonic()
            try:
                self._memory.check_room()
            except NoRoom as error:
                raise _Off(f"on {self._host}, {error}") from None

    async def _take(self, rank: int, partner: Holder | None) -> _Taken:
        channel, (size,) = self._workers[rank], await self._expect(rank, "slot")
        try:
            slot = await self._memory.take(rank, size, self._kept, self._group.worker_ranks)
        except NoRoom as error:
            raise _Off(f"on {self._host}, {error}") from None
        channel.send("slot", slot.serial, slot.capacity, descriptor=slot.file.fileno())
        saved, began_at = Saved(*await self._expect(rank, "saved")), time.monotonic()
        if saved.is_whole:
            held = Held(rank, Mark(self.number, saved.call), saved.step, self._group.world_size, saved.layout)
            slot.snapshot = Snapshot(held, size, saved.shared_bytes)
        is_copied = saved.is_whole and partner is not None and await self._copy(slot, partner, saved.is_for_stop)
        channel.send("copied", seconds := time.monotonic() - began_at)
        return _Taken(saved, is_copied, seconds * is_copied)

    async def _copy(self, slot: Slot, partner: Holder, is_for_stop: bool) -> bool:
        if time.monotonic() < self._retry_at and not is_for_stop:
            return False
        try:
            await self._transfers.put(partner, slot, self._kept, self._group.worker_ranks)
        except OSError as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._console.in_background(self._tell_of_partner(_describe(partner, error)), "a notice of snapshots")
            return False
        return True

    async def _tell_of_partner(self, problem: str) -> None:
        """Unless the partner has died, which the generation's end says better."""
        await asyncio.sleep(2 * self._session.options.session.reconnect_grace + 1)
        if self._session.ending is None and self._session.group is self._group:
            self._say_once("copy", f"snapshots will not outlast this host, since it cannot copy them to {problem}")


def _describe(holder: Holder, error: OSError) -> str:
    why = "no answer" if isinstance(error, TimeoutError) else error.strerror or str(error)
    return f"{holder.host}, at port {holder.port} of {holder.address} ({why})"


async def _all(steps: Iterable[Coroutine[object, None, T]]) -> list[T]:
    """If one fails, the others are cancelled."""
    tasks = [asyncio.create_task(each) for each in steps]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
