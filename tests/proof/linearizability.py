"""Whether what clients saw of a key could come from one operation at a time, each at an instant within its call."""

import math
from typing import Any, NamedTuple

import rdzv


class Event(NamedTuple):
    """A call with no known outcome has no end: it may take effect at any later time, or never."""

    began: float
    ended: float
    operation: str
    arguments: tuple
    result: Any


class NotLinearizable(AssertionError):
    pass


def run_model(value, operation, arguments):
    """The specification: the next value, and the result. Values are numbers, and a key starts at 0."""
    match operation, *arguments:
        case ("get",):
            return value, value
        case "set", new:
            return new, None
        case "add", amount:
            return value + amount, value + amount
        case "compare_set", expected, new:
            return (new, (True, new)) if value == expected else (value, (False, value))


def check(history):
    """Follows every way in which the calls in flight may have been ordered so far, and drops those that a result
    rules out. A way is the key's value, and the calls in flight that have already taken effect."""
    moments = [(event.began, False, index) for index, event in enumerate(history)]
    moments += [(event.ended, True, index) for index, event in enumerate(history) if event.ended < math.inf]
    ways, in_flight = {(0, frozenset())}, set()
    for _, is_end, index in sorted(moments):
        if not is_end:
            in_flight.add(index)
            continue
        unexplored, seen, possible = list(ways), set(ways), set()
        while unexplored:
            value, done = unexplored.pop()
            if index in done:
                possible.add((value, done - {index}))
                continue
            for other in in_flight - done:
                event = history[other]
                after, result = run_model(value, event.operation, event.arguments)
                way = after, done | {other}
                if (result == event.result or event.ended == math.inf) and way not in seen:
                    seen.add(way)
                    unexplored.append(way)
        if not possible:
            values = sorted({value for value, _ in ways})
            raise NotLinearizable(
                f"no order of the calls explains {history[index]}, where the key held one of {values}"
            )
        ways = possible
        in_flight.remove(index)


async def make_random_call(store, key, history, random, clock):
    """On a key that `add(key, 0)` has made. Records the call, and returns whether the server answered."""
    last_seen = next((e.result for e in reversed(history[-20:]) if e.operation in ("get", "add") and e.result), 0)
    fresh = random.randrange(10**9)
    operation, arguments = random.choice(
        [("get", ()), ("set", (fresh,)), ("compare_set", (last_seen, fresh)), *[("add", (random.randint(1, 999),))] * 3]
    )
    position = len(history)
    history.append(Event(clock(), math.inf, operation, arguments, None))
    try:
        result = await getattr(store, operation)(key, *(arguments if operation == "add" else map(str, arguments)))
    except (rdzv.Unavailable, rdzv.Timeout):
        return False
    if operation == "get":
        result = int(result)
    elif operation == "compare_set":
        result = result[0], int(result[1] or -1)
    history[position] = history[position]._replace(ended=clock(), result=result)
    return True
