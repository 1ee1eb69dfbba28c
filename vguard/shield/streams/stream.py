"""One client's stream of server-sent events, fed from as many of vLLM's as it takes."""

from vguard.shield.protocol.errors import DeathSign, sign_in_event
from vguard.shield.streams.eligibility import ResumePlan
from vguard.shield.streams.transcript import DONE, Transcript

_MAX_PARTIAL = 32 * 2**20  # the first event may hold the ids of a million prompt tokens


class Stream:
    """Passes whole events only, so that a cut never leaves the client with half of one."""

    def __init__(self, plan: ResumePlan | str, request: bytes) -> None:
        self._plan = plan
        self.transcript = Transcript(plan, request) if isinstance(plan, ResumePlan) else None
        self.seen = False  # the client has had an event
        self.done = False
        self.sign: DeathSign | None = None  # set by an event that suggests a death, which is then held back
        self._pending = bytearray()
        self._looks_for_death = True

    def feed(self, data: bytes) -> bytes:
        """What the client is to get now. Raises ShieldError if a continuation has gone wrong."""
        pending, start, out = self._pending, 0, []
        searched = max(len(pending) - 1, 0) if data else 0
        pending += data
        while self.sign is None and (end := pending.find(b"\n\n", max(start, searched)) + 2) > 1:
            event = bytes(pending[start:end])
            if self._looks_for_death and (sign := sign_in_event(event)):
                self.sign = sign
                break
            start = end
            self.seen = self.seen or not event.startswith(b":")
            self.done = self.done or event == DONE
            out.append(self.transcript.take(event) if self.transcript else event)
            if self.transcript and self.transcript.closed:
                self.done, start = True, len(pending)
        del pending[:start]
        if len(pending) > _MAX_PARTIAL and self.sign is None:
            self.transcript, self._plan, self.seen = None, "one of its events is too large", True
            out.append(self.rest())
        return b"".join(out)

    def release(self) -> bytes:
        """The engine lives, so the error was this request's own and the client is to get it."""
        self.sign, self._looks_for_death = None, False
        return self.feed(b"")

    def rest(self) -> bytes:
        """What was left unfinished when vLLM ended the stream in good order."""
        rest = bytes(self._pending)
        self._pending.clear()
        return rest

    def cut(self) -> None:
        """The engine has died: what follows comes from another."""
        self._pending.clear()
        self.sign, self._looks_for_death = None, True

    def obstacle(self) -> str | None:
        """Why the stream cannot go on after a cut."""
        return self.transcript.obstacle() if self.transcript else str(self._plan)
