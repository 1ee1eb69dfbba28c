"""Chooses what runs alone next, once a request has crashed the engine alone. Pure.

A second such crash proves something only beside a control: a request that the same start of the engine has served.
The shield sends the controls itself and discards their answers, so that it can stop one that runs long.

- To blame the same request again, the control is a copy of another client's request, or else a tiny one.
- To blame fields, a second request that shares them has to be served without them, and then crash with them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from vguard.shield.protocol.fields import Fields, control_body, smallest_like
from vguard.shield.protocol.requests import ClientRequest, RequestKind
from vguard.shield.proxy.evidence import CrashEvidence, LoneCrash

_MAX_CONTROLS = 12  # for one start of the engine


class ControlRequest(ClientRequest):
    def __init__(self, source: ClientRequest, body: bytes, earlier: LoneCrash, without: Fields | None) -> None:
        """`without` is what was taken from `source`; None if nothing of it is left."""
        super().__init__(RequestKind.INFERENCE, source.route, body, headers=source.headers)
        self.source = source
        self.earlier = earlier
        self.without = without
        # An answer that has run well past the time that the crash took need not be waited for.
        self.enough_seconds = 2 * (earlier.at - earlier.request.sent_at) + 1


@dataclass(frozen=True)
class SharedFields:
    """Two requests have them. One crashed the engine alone, and the other was served without them."""

    pattern: Fields
    earlier: LoneCrash


@dataclass
class Experiments:
    """Those of one start of the engine."""

    served: int = 0  # requests, controls among them
    implicated: dict[str | None, SharedFields] = field(default_factory=dict)  # by the second request's digest
    _sent: int = 0  # controls
    _refused: list[tuple[str | None, Fields | None]] = field(default_factory=list)  # a digest, and `without`

    def control_ended(self, control: ControlRequest, *, served: bool) -> None:
        if not served:
            self._refused.append((control.source.digest, control.without))
        elif control.without:
            self.implicated[control.source.digest] = SharedFields(control.without, control.earlier)
        elif control.without is not None:  # it was served with all of its fields
            self.implicated.pop(control.source.digest, None)

    def next_request(
        self,
        waiting: Sequence[ClientRequest],
        earlier: LoneCrash,
        evidence: CrashEvidence,
        fields_of: Callable[[ClientRequest], Fields],
    ) -> ClientRequest | None:
        """A control, or the request of `waiting` that may repeat `earlier`. None if no such request waits."""
        others = [each for each in waiting if each.digest != earlier.request.digest and each.replayable]
        shared = {each: evidence.shared(fields_of(each), earlier.request.fields) for each in others}

        def breadth(request: ClientRequest) -> tuple[int, int, bool]:
            """Fewer fields, other values and another route make a ban that covers more of the requests to come."""
            pattern = shared[request]
            return -len(pattern), list(pattern.values()).count(None), request.route != earlier.request.route

        sharing = [each for each in others if shared[each] and (each.digest, shared[each]) not in self._refused]
        second = max(sharing, key=breadth, default=None)
        accused = second or next((each for each in waiting if each.digest == earlier.request.digest), None)
        if accused is None or self._sent >= _MAX_CONTROLS:
            return accused
        if second and second.digest not in self.implicated:
            return self._control(second, earlier, shared[second]) or second
        if earlier.is_controlled_by(self.served):
            # The second may well be harmless and long, so a copy stands in for it.
            return (second and self._control(second, earlier, {})) or accused
        examples = [
            each
            for each in others
            if not shared[each] and not evidence.of(each.digest) and (each.digest, {}) not in self._refused
        ]
        if example := max(examples, key=lambda each: each.had_output, default=None):
            return self._control(example, earlier, {}) or accused
        return self._control(accused, earlier, None) or accused

    def _control(self, source: ClientRequest, earlier: LoneCrash, without: Fields | None) -> ControlRequest | None:
        if (source.digest, without) in self._refused:
            return None
        parsed = source.parsed()
        if parsed is not None and without is None:
            parsed = smallest_like(parsed)
        if parsed is not None:
            body = control_body(source.route, parsed, without or ())
        elif without == {} and source.body:  # a form, or too large to parse
            body = source.body
        else:
            return None
        self._sent += 1
        return ControlRequest(source, body, earlier, without)
