import io
import os
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.messages import MARK, MessageBuffer, MessageCodec


class Ping(NamedTuple):
    pass


@dataclass(frozen=True)
class Part:
    sizes: tuple


class Parcel(NamedTuple):
    words: tuple
    env: dict
    part: Part | None


CODEC = MessageCodec(Ping, Parcel, nested=(Part,))
words = st.binary().map(os.fsdecode) | st.text() | st.sampled_from(["dict", "Part", MARK.decode()])
parts = st.builds(Part, st.tuples(st.integers(), st.floats(allow_nan=False), st.booleans()))
parcels = st.builds(Parcel, st.lists(words).map(tuple), st.dictionaries(words, words), st.none() | parts)


@given(st.lists(parcels | st.just(Ping()), max_size=3), st.integers(1, 50))
def test_messages_arrive_as_sent_in_pieces_of_any_size(messages, size):
    data, buffer = b"".join(map(CODEC.encode, messages)), MessageBuffer(CODEC)
    arrived = [message for at in range(0, len(data), size) for message in buffer.feed(data[at : at + size])]
    assert [(type(each), each) for each in arrived] == [(type(each), each) for each in messages]


def test_stray_output_is_skipped_even_on_the_line_of_a_message():
    parcel = Parcel(("a",), {}, Part((1,)))
    output = b'WARNING \xff\n{"Ping": {}}\nno end of line' + CODEC.encode(parcel) + b"more\n"
    assert list(CODEC.read(io.BytesIO(output))) == [parcel]


@pytest.mark.parametrize(
    "text", [b"", b"3", b"{}", b'{"Ping": {}', b'{"Ping": 1}', b'{"Other": {}}', b'{"Parcel": {}}', b'{"dict": {}}']
)
def test_a_damaged_or_unknown_message_is_not_one(text):
    assert CODEC.decode(MARK + text) is None


def test_a_class_that_is_not_listed_fails_at_the_sender():
    with pytest.raises(TypeError, match="Part"):
        MessageCodec(Parcel).encode(Parcel((), {}, Part(())))
