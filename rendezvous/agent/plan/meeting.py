"""Where the agents of a launch meet, and which of them runs the server, from the flags and Slurm's variables."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from rdzv import launchers
from rdzv.protocol.endpoints import Endpoint, parse_endpoints
from rdzv.protocol.messages import DEFAULT_PORT, NO_JOB
from rdzv.protocol.tokens import is_job_token
from rdzv.session.arguments import given_or_environment
from rdzv.session.credentials import default_token
from rendezvous.agent.plan import slurm
from rendezvous.agent.plan.flags import RunFlags

_MASTER_ADDR, _MASTER_PORT = "127.0.0.1", 29500
_ANY_PORT = re.compile(r":\s*0$")
_PLACES = ("standalone", "rdzv_endpoint", "master_addr", "master_port")


class Meeting(NamedTuple):
    """`serves` is `private` for a job of one host, and `if local` where the endpoint's host runs the server."""

    endpoint: str | None
    size: tuple[int, int]
    rank: int | None
    serves: Literal["private", "always", "if local", "never"]
    style: Literal["static", "c10d", "slurm", "rdzv"] = "rdzv"


def choose_meeting(flags: RunFlags, say: Callable[[str], None]) -> Meeting:
    """Raises `ValueError`, which names the flag or the variable."""
    meeting, sources = _choose(flags, say), flags.sources
    (least, most), size_source = meeting.size, sources.get("size", "--nnodes")
    if meeting.rank is not None and least != most:
        raise ValueError(f"{sources['rank']} needs a fixed size, and {size_source} is {least}:{most}")
    if meeting.rank is not None and meeting.rank >= most:
        raise ValueError(f"{sources['rank']} is {meeting.rank}, so {size_source} must be above that, and not {most}")
    if flags.multiple_of and most - most % flags.multiple_of < least:
        raise ValueError(f"{size_source} allows no number of hosts that {sources['multiple_of']} divides")
    if flags.spare and meeting.serves == "private":
        raise ValueError("--spare is for a job that runs elsewhere: give it the flags of that job's other hosts")
    if meeting.style == "static" and (source := sources.get("is_host") or sources.get("serve")):
        say(f"{source} has no effect with static flags: node rank 0 serves")
    if "size" not in sources and not flags.standalone and (tasks := slurm.task_count()):
        choice = f"--nnodes {tasks} makes one job of srun's tasks, and --nnodes 1 a job of each"
        if flags.master_addr or (meeting.serves != "private" and (flags.rdzv_endpoint or flags.job or flags.serve)):
            raise ValueError(f"--nnodes is missing: {choice}")
        say(f"this task runs alone, as under torchrun: {choice}")
    return meeting._replace(serves="never") if flags.spare else meeting


def _choose(flags: RunFlags, say: Callable[[str], None]) -> Meeting:
    sources, backend = flags.sources, flags.rdzv_backend
    size, rank, endpoint = flags.size, flags.rank, flags.endpoint or None
    if flags.spare and rank is not None:
        say(f"{sources['rank']} has no effect with --spare: a spare takes the node rank that becomes free")
        rank = None
    places = [name for name in _PLACES if getattr(flags, name) not in (None, False, "")]
    typed = [sources[name] for name in places if sources[name].startswith("-")]
    if endpoint and typed:
        raise ValueError(f"--endpoint and {typed[0]} both say where the agents meet: drop one")
    # Under a sidecar, RDZV_ENDPOINT is for the outer job, and the PET variables are for this launch.
    if not typed and not ("RDZV_GENERATION" in os.environ and (places or _is_locked_out(flags))):
        endpoint = given_or_environment(endpoint, "RDZV_ENDPOINT")
    if (backend in ("c10d", "rdzv") or flags.standalone) and sources.get("rank") in ("--node-rank", "PET_NODE_RANK"):
        if rank:  # Job scripts often give all hosts the same, which torchrun tolerates.
            say(f"{sources['rank']} has no effect here, as under torchrun: to ask for a rank, use --rdzv-conf rank=N")
        rank = None

    if flags.standalone and not endpoint:
        return _alone(size, sources["standalone"])
    if not endpoint and backend == "c10d":
        if flags.master_addr or flags.master_port:
            say("--master-addr and --master-port have no effect with c10d, as under torchrun: it has --rdzv-endpoint")
        if _ANY_PORT.search(typed_endpoint := flags.rdzv_endpoint or "localhost"):
            return _alone(size, f"port 0 in {sources['rdzv_endpoint']}")
        place = _one_endpoint(typed_endpoint, sources.get("rdzv_endpoint"))
        return Meeting(place, size, rank, _by_is_host(flags.is_host), "c10d")
    if not endpoint and backend == "rdzv":
        endpoint = flags.rdzv_endpoint or None
    elif not endpoint and _is_static(flags, size):
        return _static(flags, size)

    if endpoint:
        return Meeting(endpoint, size, rank, _by_is_host(flags.is_host) if flags.serve else "never")
    if size == (1, 1):
        return Meeting(None, size, rank, "private")
    if slurm.task_count():
        return Meeting(str(slurm.endpoint()), size, rank, "always" if slurm.is_first_node() else "never", "slurm")
    return Meeting(f"127.0.0.1:{DEFAULT_PORT}", size, rank, "if local" if flags.serve else "never")


def _is_locked_out(flags: RunFlags) -> bool:
    """An outer job's token opens no other job on its server, and a job of one host can do without that server."""
    has_own = flags.token_file or flags.token or flags.insecure or not given_or_environment(None, "RDZV_TOKEN")
    return flags.size == (1, 1) and not has_own and is_job_token(default_token(NO_JOB).text)


def _alone(size: tuple[int, int], why: str) -> Meeting:
    if size[0] > 1:
        raise ValueError(f"{why} is for one host, and --nnodes asks for at least {size[0]}")
    return Meeting(None, (1, 1), None, "private")


def _by_is_host(is_host: bool | None) -> Literal["always", "if local", "never"]:
    return "if local" if is_host is None else "always" if is_host else "never"


def _is_static(flags: RunFlags, size: tuple[int, int]) -> bool:
    """It is torchrun's default, so a line may have nothing but its size and a node rank."""
    if flags.rdzv_endpoint or flags.master_port is not None:
        return True
    has_name = flags.job or given_or_environment(None, "RDZV_JOB") or launchers.job_name()
    is_bare = (flags.rank is not None or flags.spare) and not has_name
    return size[1] > 1 and bool(flags.master_addr or flags.rdzv_backend or is_bare)


def _static(flags: RunFlags, size: tuple[int, int]) -> Meeting:
    rank, sources = None if flags.spare else flags.rank or 0, flags.sources
    if flags.master_port == 0:
        return _alone(size, f"port 0 in {sources['master_port']}")
    if flags.rdzv_endpoint:
        if _ANY_PORT.search(flags.rdzv_endpoint):
            return _alone(size, f"port 0 in {sources['rdzv_endpoint']}")
        endpoint = _one_endpoint(flags.rdzv_endpoint, sources["rdzv_endpoint"])
    else:
        host, port = (flags.master_addr or _MASTER_ADDR).strip("[]"), flags.master_port or _MASTER_PORT
        if "://" in host:
            raise ValueError(f"{sources['master_addr']}: {host!r} is a URL, so give only its host")
        if host.count(":") == 1:
            raise ValueError(f"{sources['master_addr']}: {host!r} has a port, which goes in --master-port")
        endpoint = _one_endpoint(str(Endpoint(host, port)), sources.get("master_addr"))
    return Meeting(endpoint, (size[1], size[1]), rank, "always" if rank == 0 else "never", "static")


def _one_endpoint(text: str, source: str | None) -> str:
    try:
        return ",".join(map(str, parse_endpoints(text)))
    except ValueError as problem:
        raise ValueError(f"{source}: {problem}") from None
