"""The output of a prepared start is held back until it serves."""

import os
from types import SimpleNamespace

import pytest

from tests.support import wait_for
from vguard.engine.output.pump import CHUNK, MOST_HELD, OutputPump


class Sink:
    """Takes the place of an outlet, or of the log's scanner."""

    def __init__(self):
        self.data, self.has_room = b"", True

    def put(self, chunk, *_):
        self.data += chunk

    feed = put

    def wait_for_room(self, timeout):
        return self.has_room

    def close(self):
        pass


class HeldOutput:
    def __init__(self):
        self.out, self.err, self.scanned = Sink(), Sink(), Sink()
        self.pump = OutputPump(SimpleNamespace(out=self.out, err=self.err), holds=True)
        self.pump.start(self.scanned)

    def write(self, stream, data):
        total = len(self.scanned.data) + len(data)
        os.write(self.pump.inlets[stream], data)
        wait_for(lambda: len(self.scanned.data) == total, "the scanner to get it")


@pytest.fixture
def held():
    output = HeldOutput()
    yield output
    output.pump.close_inlets()


def test_it_is_scanned_at_once_and_later_passed_on_once_each_stream_to_its_own(held):
    held.write(0, b"first \xff")
    held.write(1, b"warning\n")
    assert (held.out.data, held.err.data) == (b"", b"")
    assert held.pump.release() == 0
    held.write(0, b" second\n")
    assert held.pump.release() == 0
    assert (held.out.data, held.err.data) == (b"first \xff second\n", b"warning\n")


def test_the_beginning_is_kept_the_rest_is_counted_and_a_full_outlet_holds_nothing_up(held):
    held.out.has_room = False
    written = os.urandom(3 * MOST_HELD)
    held.write(0, written)
    dropped = held.pump.release()
    assert MOST_HELD <= len(held.out.data) < MOST_HELD + CHUNK
    assert held.out.data == written[:-dropped]
    assert held.pump.release() == 0
