import pytest

from rdzv.protocol.endpoints import parse_endpoints


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("head:1234", "head:1234"),
        ("head", "head:29400"),
        ("  tcp://head:1234/ \r\n", "head:1234"),
        ("RDZV://head_1.example./", "head_1.example.:29400"),
        ("head : 1234", "head:1234"),
        ("[::1]:1234", "[::1]:1234"),
        ("tcp://[::1]/", "[::1]:29400"),
        ("fd00::2", "[fd00::2]:29400"),
        ("[fe80::1%eth0]:1", "[fe80::1%eth0]:1"),
        ("a:1, rdzv://b ,[::1]:3,", "a:1 b:29400 [::1]:3"),
    ],
)
def test_endpoints_are_read_as_people_type_them(typed, read):
    assert " ".join(map(str, parse_endpoints(typed))) == read


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        (" ", "it is empty"),
        (":1234", "the host is missing"),
        ("29400", "write 127.0.0.1:29400"),
        ("head:", "port must be a number"),
        ("head:70000", "from 1 to 65535"),
        ("head:²", "port must be a number"),
        ("http://head", "use tcp://, rdzv://"),
        ("rdzv://head:1/job", "drop the path"),
        ("two words:1", "not a host name"),
        ("::1:29400", r"write \[address\]:port"),
    ],
)
def test_a_wrong_endpoint_says_what_to_change(typed, advice):
    with pytest.raises(ValueError, match=advice):
        parse_endpoints(typed)
