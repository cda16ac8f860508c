"""Each operation's arguments. The client checks them to tell its caller, the server to protect itself."""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, get_args

from rdzv.protocol.errors import FailureKind, Symptom
from rdzv.protocol.messages import (
    DETAIL_LENGTH_MAX,
    HANG_SECONDS_MIN,
    LOG_LINE_LENGTH_MAX,
    LOG_LINES_MAX,
    PAGE_LENGTH_MAX,
    REASON_LENGTH_MAX,
    REMEMBERED_GENERATIONS_MAX,
    REMEMBERED_HOSTS_LENGTH_MAX,
    REMEMBERED_MARKS_MAX,
    REPORT_BYTES_MAX,
    SIGNATURE_LENGTH_MAX,
    STEP_MAX,
    WATCHED_WORKERS_MAX,
    WINDOW_RESTARTS_MAX,
    About,
    JobSpec,
    MemberSpec,
    Policy,
    StepSource,
)
from rdzv.protocol.pmi import LINE_BYTES_MAX
from rdzv.protocol.snapshots import CALLS_MAX, DIGEST_BYTES_MAX, HELD_MAX
from rdzv.protocol.tokens import NONCE_BYTES

COLLECTIVES = ("broadcast", "broadcast_object_list", "all_gather", "gather", "scatter")
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

_NAME_LENGTH_MAX = 255
_TOPOLOGY_DEPTH_MAX = 16
_COUNT_MAX = 2**31 - 1
_TTL_SECONDS_MIN = 0.1
_BACKOFF_SECONDS_MAX = 86400.0
_compile = cache(compile)


class TooLong:
    """Replaces a list that is too long to decode, so that only its request is refused and the connection stays."""

    def __init__(self, count: int) -> None:
        self.count = count


class Rule(NamedTuple):
    """None passes the bounds and the condition, if it is one of the types."""

    types: tuple[type, ...]
    expected: str
    condition: Callable[[Any], object] | None = None
    bounds: tuple[float, float] = 0, sys.maxsize  # of a number's value, or of anything else's length
    fields: dict[str, Any] | None = None  # a record's rules

    def or_none(self) -> Rule:
        return self._replace(types=(*self.types, NoneType))

    def accepts(self, value: Any) -> bool:
        return _as_one_test([self])([value])


def _as_one_test(rules: Collection[Rule]) -> Callable[[Sequence[Any]], bool]:
    """The rules are compiled to one expression, since a loop over them slows a large start."""
    tests, names = [f"len(given) == {len(rules)}"], dict[str, object](inf=math.inf)
    for index, (types, _, condition, (least, most), _) in enumerate(rules):
        names |= {f"types{index}": types, f"condition{index}": condition}
        size = "value" if issubclass(types[0], int | float) else "len(value)"
        test = f"{least} <= {size} <= {most}" + f" and condition{index}(value)" * bool(condition)
        test = f"(value is None or {test})" if NoneType in types else test
        tests.append(f"type(value := given[{index}]) in types{index} and {test}")
    return eval(_compile(f"lambda given: {' and '.join(tests)}", __name__, "eval"), names)  # type: ignore[no-any-return]


def _integer(least: int, most: int = _COUNT_MAX) -> Rule:
    return Rule((int,), f"an integer from {least} to {most}", bounds=(least, most))


def _seconds(least: float) -> Rule:
    return Rule((float, int), f"at least {least:g} seconds", bounds=(float(least), math.inf))


def _text(length_max: int) -> Rule:
    return Rule((str,), f"a string of at most {length_max} characters", bounds=(0, length_max))


def _bytes(length_max: int) -> Rule:
    return Rule((bytes,), f"at most {length_max} bytes", bounds=(0, length_max))


def _list_of(item_type: type) -> Rule:
    only = {item_type}
    return Rule(
        (list,), f"a list of {item_type.__name__}", lambda items: not items or only.issuperset(map(type, items))
    )


def _one_of(*choices: str) -> Rule:
    return Rule((str,), f"one of {', '.join(choices)}", choices.__contains__)


def _record(rules: dict[str, Rule]) -> Rule:
    """A record that travels as one array."""
    return Rule((list,), f"[{', '.join(rules)}]", _as_one_test(rules.values()), fields=rules)


def _several(item: Rule, count_max: int) -> Rule:
    test = _as_one_test([item])
    expected = f"at most {count_max} of {item.expected}"
    return Rule((list,), expected, lambda items: all(test([each]) for each in items), (0, count_max))


def _are_names(levels: list[Any]) -> bool:
    for level in levels:
        if type(level) is not str or not (0 < len(level) <= _NAME_LENGTH_MAX and level.isprintable()):
            return False
    return True


_NAME = Rule(
    (str,), f"a string of 1 to {_NAME_LENGTH_MAX} printable characters", str.isprintable, (1, _NAME_LENGTH_MAX)
)
_KEY = Rule((str,), "a string")
_VALUE = Rule((bytes,), "bytes")
_FLAG = Rule((bool,), "True or False", bounds=(False, True))
_GENERATION = _integer(0, INT64_MAX)
_REASON = _text(REASON_LENGTH_MAX)
_ONE_KEY = {"generation": _GENERATION, "key": _KEY}
_MANY_KEYS = {"generation": _GENERATION, "keys": _list_of(str)}
_MEMBER = {
    "min_size": _integer(1),
    "max_size": _integer(1),
    "multiple_of": _integer(1),
    "last_call": _seconds(0),
    "rejoin_timeout": _seconds(0),
    "max_restarts": _integer(0).or_none(),
    "agree_on": _NAME.or_none(),
    "name": _NAME,
    "host": _NAME,
    "address": _NAME.or_none(),
    "port": _integer(0, 65535),
    "rank": _integer(0).or_none(),
    "slots": _integer(1),
    "role": _NAME,
    "topology": Rule(
        (list,), f"at most {_TOPOLOGY_DEPTH_MAX} names, each {_NAME.expected}", _are_names, (0, _TOPOLOGY_DEPTH_MAX)
    ),
    "is_agent": _FLAG,
    "peer_port": _integer(0, 65535),
}
_POLICY = {
    "restart_backoff": Rule(
        (float, int), f"at most {_BACKOFF_SECONDS_MAX:g} seconds", bounds=(0, _BACKOFF_SECONDS_MAX)
    ),
    "restart_window": _seconds(1),
    "bench_hosts": _FLAG,
    "stop_timeout": _seconds(0),
}
LAUNCH = {
    "agent": _text(3 * _NAME_LENGTH_MAX),
    "launch_id": _NAME.or_none(),
    "command": _NAME,
    "is_spare": _FLAG,
    "age": _seconds(0),
    "is_id_given": _FLAG,
}
_RECORDS = {"policy": _record(_POLICY).or_none(), "launch": _record(LAUNCH).or_none()}
_KIND = _one_of(*get_args(FailureKind))
_SIGNATURE, _MESSAGE = _text(SIGNATURE_LENGTH_MAX), _text(2 * REASON_LENGTH_MAX)
_FAULT = _record(
    {
        "kind": _KIND,
        "reason": _REASON,
        "detail": _text(DETAIL_LENGTH_MAX),
        "symptom": _one_of(*get_args(Symptom)).or_none(),
        "signature": _SIGNATURE,
    }
)
_STEP, _AGE = _integer(-STEP_MAX, STEP_MAX), Rule((float, int), "a finite number of seconds", bounds=(0, _COUNT_MAX))
_STEPS = _record(
    {
        "source": _one_of(*get_args(StepSource)),
        "first": _STEP,
        "last": _STEP,
        "first_at": _AGE,
        "last_at": _AGE,
        "seconds": _AGE.or_none(),
    }
)

_TIME = Rule((float, int), "a finite time", bounds=(0, 2**34))
_PAST_GENERATION = {
    "number": _integer(1),
    "started_at": _TIME,
    "ended_at": _TIME.or_none(),
    "hosts": _text(REMEMBERED_HOSTS_LENGTH_MAX),
    "slots": _several(_integer(1), REMEMBERED_HOSTS_LENGTH_MAX),
    "ending": _record(
        {"message": _MESSAGE, "rank": _integer(-1), "member": _REASON, "host": _REASON, "fault": _FAULT}
    ).or_none(),
}
_STORY = {
    "restarts": _integer(0),
    "failed_at": _several(_TIME, WINDOW_RESTARTS_MAX + 1),
    "quick_failures": _integer(0),
    "first_failure": _record({"generation": _integer(1), "cause": _MESSAGE}).or_none(),
    "blame": _record(
        {
            "host": _REASON,
            "node_rank": _integer(0),
            "is_last_rank": _FLAG,
            "kind": _KIND,
            "signature": _SIGNATURE,
            "excuses": _integer(-1, INT64_MAX),
        }
    ).or_none(),
    "started_at": _TIME,
    "failures": _integer(0),
    "lost": _several(_TIME.or_none(), 16),
    "steps_redone": _integer(0, INT64_MAX),
    "peak": _record({"source": _one_of(*get_args(StepSource)), "step": _STEP, "first": _STEP}).or_none(),
    "generations": _several(_record(_PAST_GENERATION), REMEMBERED_GENERATIONS_MAX),
}
_MARK = {
    "state": _one_of("cordoned", "benched", "cleared"),
    "host": _NAME,
    "reason": _REASON,
    "since": _TIME,
    "signature": _SIGNATURE,
}
_MEMORY = _record(
    {
        "generation": _integer(0),
        "issued_at": _TIME,
        "marks": _several(_record(_MARK), REMEMBERED_MARKS_MAX),
        "stop": _record({"rank": _integer(-1), "kind": _KIND, "reason": _MESSAGE}).or_none(),
        "story": _record(_STORY).or_none(),
    }
)

_CALL, _INTERVAL, _DIGEST = _integer(0, CALLS_MAX), _integer(1, CALLS_MAX), _bytes(DIGEST_BYTES_MAX)
_SNAPSHOT = _record({"generation": _GENERATION, "call": _CALL})
_HELD = {
    "rank": _integer(0),
    "mark": _SNAPSHOT,
    "step": _STEP,
    "world_size": _integer(1),
    "layout": _DIGEST,
    "digest": _DIGEST,
}
_VERDICT = {"round": _CALL, "safe": _SNAPSHOT.or_none(), "due": _CALL, "interval": _INTERVAL, "trouble": _REASON}
_RANGES = Rule((list,), "ranks as ranges", lambda ends: len(ends) % 2 == 0 and all(type(each) is int for each in ends))
_LINE = {"generation": _GENERATION, "text": _text(LOG_LINE_LENGTH_MAX), "ranks": _RANGES, "age": _AGE}

OPERATIONS: dict[str, dict[str, Rule]] = {
    "hello": {
        "version": _integer(1),
        "job": _NAME,
        "expiry": _integer(0, INT64_MAX),
        "nonce": Rule((bytes,), f"{NONCE_BYTES} random bytes", bounds=(NONCE_BYTES, NONCE_BYTES)).or_none(),
    },
    "open": {
        "proof": _bytes(32).or_none(),
        "session": Rule((bytes,), "16 random bytes", bounds=(16, 16)),
        "attempt": _integer(1, INT64_MAX),
        "resume": _FLAG,
        "ttl": _seconds(_TTL_SECONDS_MIN),
        "reconnect_grace": _seconds(0),
        "address": _NAME,
        "workers_of": _GENERATION,
    },
    "ping": {},
    "cancel": {},
    "explain": {},
    "bye": {"fault": _FAULT.or_none(), "reason": _REASON},
    "join": {**_MEMBER, "fault": _FAULT.or_none(), **_RECORDS},
    "reclaim": {
        **_MEMBER,
        "generation": _integer(1),
        "seat": _integer(0),
        "size": _integer(1),
        "restarts": _integer(0),
        "failed_rank": _integer(-1),
        "fault": _FAULT.or_none(),
        "server_seat": _integer(0).or_none(),
        "is_stopping": _FLAG,
        "has_finished": _FLAG,
        "was_cut_off": _FLAG,
        "memory": _MEMORY.or_none(),
        **_RECORDS,
    },
    "remind": {"is_spare": _FLAG, "memory": _MEMORY.or_none()},
    "warn": {"generation": _GENERATION, "text": _REASON},
    "quit": {"reason": _REASON},
    "history": {},
    "status": {
        "view": _one_of("server", "jobs", "summary", "job", "members", "barriers", "history", "standing"),
        "workers": _FLAG,
        "offset": _integer(0),
        "limit": _integer(1, PAGE_LENGTH_MAX),
    },
    "hosts": {"generation": _GENERATION, "offset": _integer(0), "limit": _integer(1, PAGE_LENGTH_MAX)},
    "find": {"word": _NAME, "offset": _integer(0), "limit": _integer(1, PAGE_LENGTH_MAX)},
    "stacks": {},
    "logs": {
        "first_generation": _GENERATION,
        "last_generation": _GENERATION.or_none(),
        "ranks": _RANGES._replace(bounds=(2, 2 * PAGE_LENGTH_MAX)).or_none(),
        "host": _NAME.or_none(),
        "lines": _integer(1, LOG_LINES_MAX),
        "reader": _NAME.or_none(),
    },
    "lines": {"serial": _integer(1, INT64_MAX), "lines": _several(_record(_LINE), LOG_LINES_MAX), "note": _REASON},
    "describe": dict.fromkeys(About._fields, _REASON),
    "subscribe": {"runs_server": _FLAG, "had": _several(_REASON, PAGE_LENGTH_MAX)},
    "abort_job": {"reason": _REASON},
    "drop_job": {"reason": _REASON},
    "restart_job": {"reason": _REASON},
    "cordon": {"host": _NAME, "reason": _REASON},
    "uncordon": {"host": _NAME},
    "host_check": {"host": _NAME, "problem": _REASON.or_none()},
    "meet": {"name": _NAME, "size": _integer(1), "rank": _integer(0).or_none(), "host": _NAME},
    "members": {"generation": _GENERATION},
    "barrier": {"generation": _GENERATION, "name": _NAME, "ranks": _list_of(int)},
    "collective": {
        "generation": _GENERATION,
        "kind": _one_of(*COLLECTIVES),
        "root": _integer(0),
        "pickle": _FLAG,
        "parts": _list_of(bytes),
    },
    "too_large": {
        "generation": _GENERATION,
        "kind": _one_of(*COLLECTIVES),
        "root": _integer(0),
        "pickle": _FLAG,
        "size": _integer(0, INT64_MAX),
    },
    "close": {"generation": _GENERATION},
    "abort": {"generation": _GENERATION, "fault": _FAULT, "final": _FLAG},
    "give_up": {"generation": _GENERATION, "fault": _FAULT, "exit_code": _integer(1, 255)},
    "plan_stop": {"generation": _GENERATION, "kind": _one_of("left", "resize"), "reason": _REASON},
    "should_stop": {
        "generation": _GENERATION,
        "rewinds": _integer(0, INT64_MAX),
        "step": _integer(INT64_MIN, INT64_MAX).or_none(),
    },
    "await_signal": {"generation": _GENERATION},
    "offer": {
        "generation": _GENERATION,
        "run": _TIME,
        "floor": _SNAPSHOT,
        "held": _several(_record(_HELD), HELD_MAX),
        "reached": _several(_record({"generation": _GENERATION, "step": _STEP}), REMEMBERED_GENERATIONS_MAX),
        "layouts": _several(_DIGEST, HELD_MAX),
        "checkpoint_step": _STEP.or_none(),
    },
    "snapshot": {
        "generation": _GENERATION,
        "previous": _record(_VERDICT),
        "first_call": _CALL,
        "last_call": _CALL,
        "step": _STEP,
        "interval": _INTERVAL,
        "partner": _text(_NAME_LENGTH_MAX),
        "is_copied": _FLAG,
        "is_for_stop": _FLAG,
        "trouble": _REASON,
    },
    "outdate": {"generation": _GENERATION, "call": _CALL, "refusal": _REASON},
    "progress": {
        "generation": _GENERATION,
        "warning": _seconds(HANG_SECONDS_MIN),
        "timeout": _seconds(HANG_SECONDS_MIN),
        "moves": _integer(0, INT64_MAX),
        "still_seconds": _seconds(0),
        "is_waiting": _FLAG,
        "first_rank": _integer(0),
        "samples": _integer(0),
        "shares": _bytes(WATCHED_WORKERS_MAX),
        "works": _integer(0, INT64_MAX),
        "idle_seconds": _seconds(0),
        "steps": _STEPS.or_none(),
    },
    "report": {"generation": _GENERATION, "serial": _integer(1, INT64_MAX), "report": _bytes(REPORT_BYTES_MAX)},
    "set": {**_ONE_KEY, "value": _VALUE},
    "get": _ONE_KEY,
    "add": {**_ONE_KEY, "amount": _integer(INT64_MIN, INT64_MAX)},
    "append": {**_ONE_KEY, "value": _VALUE},
    "compare_set": {**_ONE_KEY, "expected": _VALUE.or_none(), "desired": _VALUE},
    "check": _MANY_KEYS,
    "wait": _MANY_KEYS,
    "delete": _ONE_KEY,
    "multi_get": _MANY_KEYS,
    "multi_set": {**_MANY_KEYS, "values": _list_of(bytes)},
    "keys": {"generation": _GENERATION, "prefix": _KEY},
    "queue_push": {**_ONE_KEY, "value": _VALUE},
    "queue_pop": _ONE_KEY,
    "queue_len": _ONE_KEY,
    "tcpstore": {
        "generation": _GENERATION,
        "command": _KEY,
        "keys": _list_of(bytes),
        "values": _list_of(bytes),
        "number": _integer(INT64_MIN, INT64_MAX),
    },
    "pmi": {
        "generation": _GENERATION,
        "rank": _integer(0),
        "turn": _integer(0, INT64_MAX),
        "line": _bytes(LINE_BYTES_MAX),
    },
}


@cache
def signature(operation: str) -> Callable[[Sequence[Any]], bool]:
    return _as_one_test(OPERATIONS[operation].values())


def check_arguments(operation: str, arguments: Sequence[Any]) -> None:
    if not signature(operation)(arguments):
        raise fault_in(operation, arguments)


def fault_in(operation: str, arguments: Sequence[Any]) -> TypeError | ValueError:
    """For a request that its signature does not accept: which argument is wrong, and what it should be."""
    if (rules := OPERATIONS.get(operation)) is None:
        return ValueError(f"there is no operation {reprlib.repr(operation)}")
    return _fault_among(operation, rules, arguments)


def _fault_among(operation: str, rules: dict[str, Rule], arguments: Sequence[Any]) -> TypeError | ValueError:
    if len(arguments) != len(rules):
        return TypeError(f"{operation} takes {len(rules)} arguments ({', '.join(rules)}), not {len(arguments)}")
    named = zip(rules, arguments, strict=True)
    name, value = next((name, value) for name, value in named if not rules[name].accepts(value))
    if type(value) not in rules[name].types:
        return TypeError(f"{name} must be {rules[name].expected}, not {type(value).__name__}")
    if fields := rules[name].fields:
        return _fault_among(name, fields, value)
    return ValueError(f"{name} must be {rules[name].expected}, not {reprlib.repr(value)}")


def check_join(job_spec: JobSpec, spec: MemberSpec, policy: Policy | None) -> None:
    """Raise `ValueError` for arguments that are fine one by one but not together."""
    if job_spec.min_size > job_spec.max_size:
        raise ValueError(f"size must be (min, max) with min <= max, not ({job_spec.min_size}, {job_spec.max_size})")
    if job_spec.largest < job_spec.smallest:
        raise ValueError(f"{job_spec.describe_size()} allows no group: change size or multiple_of")
    has_window = policy is not None and policy.restart_window < math.inf
    if has_window and (job_spec.max_restarts is None or job_spec.max_restarts > WINDOW_RESTARTS_MAX):
        raise ValueError(f"restart_window needs max_restarts, of at most {WINDOW_RESTARTS_MAX}")
    if spec.rank is not None and job_spec.min_size != job_spec.max_size:
        raise ValueError(f"rank= needs a fixed size, not {job_spec.describe_size()}: drop rank or fix the size")
    if spec.rank is not None and spec.rank >= job_spec.max_size:
        raise ValueError(
            f"rank must be from 0 to {job_spec.max_size - 1} at {job_spec.describe_size()}, not {spec.rank}"
        )
