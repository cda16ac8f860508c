import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdzv.protocol import pmi
from tests.proof import parsers

NAMES = list(parsers.SAMPLES)


@pytest.mark.parametrize("name", NAMES)
def test_the_samples_are_whole_requests(name):
    assert getattr(parsers, name)(b"".join(parsers.SAMPLES[name])) == len(parsers.SAMPLES[name])


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=200)
@given(data=st.data())
def test_mangled_requests_harm_nobody_else(name, data):
    stream = bytearray(b"".join(data.draw(st.lists(st.sampled_from(parsers.SAMPLES[name]), max_size=8))))
    edits = st.tuples(st.integers(0, len(stream)), st.integers(0, 2), st.binary(max_size=2))
    for position, length, replacement in data.draw(st.lists(edits, max_size=3)):
        stream[position : position + length] = replacement
    assert getattr(parsers, name)(bytes(stream)) <= len(stream)


words = st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=20)


@given(words, words, st.sampled_from([b"\n", b" \n", b"\r\n"]))
def test_a_pmi_line_reads_back(key, value, ending):
    (line,) = pmi.LineReader().feed(pmi.encode_line("put", key=key, value=value)[:-1] + ending)
    assert pmi.decode_line(line) == {"cmd": "put", "key": key, "value": value}
