"""The checker itself."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.proof.linearizability import Event, NotLinearizable, check, run_model

SET = Event(0, 1, "set", (5,), None)


def get(began, result):
    return Event(began, began + 1, "get", (), result)


@pytest.mark.parametrize(
    "history",
    [
        [SET, get(2, 0)],
        [Event(0, 1, "add", (1,), 1), get(2, 2)],
        [Event(0, 9, "add", (1,), 1), Event(0, 9, "add", (1,), 1)],
        [SET._replace(ended=9), get(1, 5), get(3, 0)],
        [Event(0, math.inf, "add", (1,), None), get(1, 1), get(3, 2)],
        [Event(0, 9, "compare_set", (0, new), (True, new)) for new in (1, 2)],
    ],
    ids=["lost", "twice", "one sum for two", "backwards", "unknown, twice", "two winners"],
)
def test_an_impossible_history_is_refused(history):
    with pytest.raises(NotLinearizable):
        check(history)


calls = st.sampled_from([("get", ()), ("set", (3,)), ("add", (1,)), ("add", (2,)), ("compare_set", (3, 7))])
slack = st.floats(0.1, 3)


@given(st.lists(st.tuples(calls, slack, slack | st.just(math.inf), st.booleans()), max_size=10))
def test_any_history_of_a_true_register_passes(script):
    value, history = 0, []
    for instant, ((operation, arguments), before, after, takes_effect) in enumerate(script):
        next_value, result = run_model(value, operation, arguments)
        value = next_value if after < math.inf or takes_effect else value
        history.append(Event(instant - before, instant + after, operation, arguments, result))
    check(history)
    with pytest.raises(NotLinearizable):
        check([*history, get(100, -1)])
