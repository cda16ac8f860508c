"""A wrong argument fails in the caller, and says what to change."""

import math

import numpy
import pytest

import rdzv


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"job": None}, ValueError, "set RDZV_JOB"),
        ({"job": "two\nlines"}, ValueError, "job must be a string of 1 to 255 printable"),
        ({"job": 7}, TypeError, "job must be a string"),
        ({"size": None}, ValueError, "size is missing"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": "4"}, TypeError, "size must be an integer, not str"),
        ({"size": True}, TypeError, "size must be an integer, not bool"),
        ({"size": (4, 2)}, ValueError, "min <= max"),
        ({"size": (1, 2, 3)}, ValueError, r"a number or \(min, max\)"),
        ({"size": 6, "multiple_of": 4}, ValueError, "change size or multiple_of"),
        ({"rank": 2}, ValueError, "rank must be from 0 to 1"),
        ({"rank": -1}, ValueError, "rank must be an integer from 0"),
        ({"rank": 0, "size": (1, 2)}, ValueError, "needs a fixed size"),
        ({"slots": 0}, ValueError, "slots must be an integer from 1"),
        ({"name": " "}, ValueError, "name must be a string of 1 to"),
        ({"topology": [None]}, ValueError, "topology must be"),
        ({"timeout": -1}, ValueError, "math.inf for no limit"),
        ({"timeout": math.nan}, ValueError, "timeout must be 0 or more"),
        ({"timeout": None}, TypeError, "timeout must be seconds or a timedelta"),
        ({"exit_timeout": "5"}, TypeError, "exit_timeout must be seconds"),
        ({"ttl": 0}, ValueError, "ttl must be at least 0.1 seconds"),
        ({"endpoint": ("host", 1)}, TypeError, "endpoint must be a string"),
        ({"token": "x" * 600}, ValueError, "a token has at most 512 characters$"),
        ({"world_size": 2}, TypeError, r"join\(\) got an unexpected keyword argument 'world_size'"),
    ],
)
def test_join(server, options, error, advice):
    with pytest.raises(error, match=advice):
        rdzv.join(**{"job": "job", "size": 2} | options)


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda g: g.store.set("k", 5), TypeError, "value must be bytes or str, not int"),
        (lambda g: g.store.get(b"k"), TypeError, "key must be a string, not bytes"),
        (lambda g: g.store.add("k", 1.5), TypeError, "amount must be an integer"),
        (lambda g: g.store.add("k", 2**63), ValueError, "amount must be an integer from"),
        (lambda g: g.store.wait([1]), ValueError, "keys must be a list of str"),
        (lambda g: g.store.multi_set(["a", "b"]), TypeError, "takes a dict"),
        (lambda g: g.store.multi_set(["a", "b"], ["1"]), ValueError, "one value for each key"),
        (lambda g: g.store.get("k", timeout="1"), TypeError, "timeout must be seconds"),
        (lambda g: g.barrier(30), TypeError, "name must be a string"),
        (lambda g: g.barrier("x", 30), TypeError, "a timeout goes by keyword"),
        (lambda g: g.barrier(ranks=[]), ValueError, "must include the caller"),
        (lambda g: g.barrier(ranks=[0, 1]), ValueError, "a rank from 0 to 0, not 1"),
        (lambda g: g.broadcast(1, src=1), ValueError, "src must be a rank"),
        (lambda g: g.broadcast({1, 2}), TypeError, "pickle=True"),
        (lambda g: g.all_gather(2**70), TypeError, "pickle=True"),
        (lambda g: g.scatter([1, 2]), ValueError, "one value for each of the 1 ranks, not 2"),
        (lambda g: g.scatter(None), TypeError, "values must be a list of 1"),
        (lambda g: g.broadcast_object_list((1,)), TypeError, "filled in place"),
        (lambda g: g.env(1), ValueError, "slot must be from 0 to 0"),
        (lambda g: g.on_failure(None), TypeError, "callback must be a function"),
    ],
)
def test_calls_on_a_group(server, call, error, advice):
    with rdzv.join("job", size=1) as group:
        sent = group.traffic.messages_sent
        with pytest.raises(error, match=advice):
            call(group)
        assert group.traffic.messages_sent == sent
        assert group.all_gather("still fine") == ["still fine"]


def test_numpy_numbers_and_a_topology_path_are_welcome(server):
    with rdzv.join("job", size=numpy.int64(1), timeout=numpy.float32(9), topology=" rack1 / s2/") as group:
        assert (group.store.add("n", numpy.int32(2)), group.timeout) == (2, 9)
