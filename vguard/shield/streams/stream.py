"""One client's stream of server-sent events, fed from as many of vLLM's as it takes."""

from vguard.shield.config import ServerTraits
from vguard.shield.protocol.errors import DeathSign, interrupted, sign_in_event
from vguard.shield.streams.eligibility import ResumePlan, plan_resume
from vguard.shield.streams.formats import DONE, FORMATS
from vguard.shield.streams.journal import CANNOT, ENTRIES, FAILED, JournalPlan, StreamJournal
from vguard.shield.streams.transcript import Transcript

_MAX_PARTIAL = 32 * 2**20  # the first event may hold the ids of a million prompt tokens

Plan = JournalPlan | ResumePlan | str


def plan_for(route: str, body: bytes, traits: ServerTraits) -> Plan:
    """How this request's stream would be resumed: with the hook, or else by vLLM's public API. Or why it would not."""
    if traits.resume_key is None:
        return plan_resume(route, body, traits)
    if route not in FORMATS:
        return "streams of this route are not resumed"
    return JournalPlan(FORMATS[route], traits) if b'"stream"' in body else "its request was not understood"


class Stream:
    """Passes whole events only, so that a cut never leaves the client with half of one."""

    def __init__(self, plan: Plan, request: bytes) -> None:
        self.plan = plan
        self.kept: StreamJournal | Transcript | None = None  # what it takes to resume
        if isinstance(plan, JournalPlan):
            self.kept = StreamJournal(plan.format)
        elif isinstance(plan, ResumePlan):
            self.kept = Transcript(plan, request)
        self.seen = False  # the client has had an event
        self.done = False
        self.sign: DeathSign | None = None  # set by an event that suggests a death, which is then held back
        self._last = plan.format.last if isinstance(plan, JournalPlan) else (DONE,)
        self._has_hook = isinstance(plan, JournalPlan)
        self._obstacle = plan if isinstance(plan, str) else None
        self._was_cut = False
        self._pending = bytearray()
        self._looks_for_death = True

    def feed(self, data: bytes) -> bytes:
        """What the client is to get now. Raises ShieldError if a continuation has gone wrong."""
        pending, start, out = self._pending, 0, []
        searched = max(len(pending) - 1, 0) if data else 0
        pending += data
        while self.sign is None and (end := pending.find(b"\n\n", max(start, searched)) + 2) > 1:
            event, entries = bytes(pending[start:end]), b""
            if self._has_hook and event.startswith(ENTRIES):
                entries, _, event = event[len(ENTRIES) :].partition(b"\n")
            if self._looks_for_death and (sign := _sign_in(event)):
                self.sign = sign
                break
            start = end
            if entries and isinstance(self.kept, StreamJournal):
                self.kept.note(entries)
            if self._has_hook and event.startswith((CANNOT, FAILED)):
                self._heed(event)
                continue
            out.append(self.kept.take(event) if self.kept else event)
            self.seen = self.seen or not event.startswith(b":")
            self.done = self.done or event.startswith(self._last)
            if self.kept and self.kept.closed:
                self.done, start = True, len(pending)
        del pending[:start]
        if len(pending) > _MAX_PARTIAL and self.sign is None:
            self.give_up("one of its events is too large")
            if not self._has_hook:  # a journal's lines must not reach the client
                self.kept, self.seen = None, True
                out.append(self.rest())
        return b"".join(out)

    def _heed(self, notice: bytes) -> None:
        """The hook's journal ends here."""
        cannot = notice.startswith(CANNOT)
        why = notice[len(CANNOT) :].strip().decode(errors="replace") if cannot else "vLLM has failed this request"
        if self._was_cut and (cannot or (isinstance(self.kept, StreamJournal) and self.kept.is_behind)):
            raise interrupted(why)
        self.give_up(why)

    def give_up(self, why: str) -> None:
        """The stream goes on, but will not outlast another cut."""
        self._obstacle = self._obstacle or why
        if isinstance(self.kept, StreamJournal):
            self.kept.drop_entries()

    def release(self) -> bytes:
        """The engine lives, so the error was this request's own and the client is to get it."""
        self.sign, self._looks_for_death = None, False
        return self.feed(b"")

    def rest(self) -> bytes:
        """What was left unfinished when vLLM ended the stream in good order."""
        if isinstance(self.kept, StreamJournal) and self.kept.is_behind:
            raise interrupted("the resumed stream is shorter than what was already sent")
        rest = bytes(self._pending)
        self._pending.clear()
        return rest.partition(b"\n")[2] if self._has_hook and rest.startswith(ENTRIES) else rest

    def cut(self) -> None:
        """The engine has died: what follows comes from another."""
        self._pending.clear()
        self.sign, self._looks_for_death, self._was_cut = None, True, True

    def obstacle(self) -> str | None:
        """Why the stream cannot go on after a cut, whichever vLLM comes next."""
        return self._obstacle or (self.kept.obstacle() if isinstance(self.kept, Transcript) else None)

    def obstacle_at(self, traits: ServerTraits) -> str | None:
        """Why it cannot go on at the vLLM that has come next. `self.plan.traits` are those of the first."""
        if not isinstance(self.plan, str) and self.plan.traits.model != traits.model:
            return "vLLM now serves another model"
        if isinstance(self.plan, JournalPlan) and traits.resume_key is None:
            return "vguard's resume hook is no longer in force"
        return None


def _sign_in(event: bytes) -> DeathSign | None:
    if event.startswith(FAILED):
        return DeathSign.STRONG if b"Dead" in event else DeathSign.LIKELY
    return sign_in_event(event)
