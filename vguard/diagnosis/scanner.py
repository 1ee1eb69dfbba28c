"""Reads vLLM's output in one pass and bounded memory, live or from a file.

Nearly all of a log is traffic: the access log, throughput lines and logged requests. Those lines are told by a
substring and counted in bulk. Only the rest is parsed.
"""

import re
from collections import Counter
from dataclasses import replace

from vguard.core.failure import Cause, Diagnosis, Evidence, HostEvidence, LoggedFigures
from vguard.diagnosis import markers
from vguard.diagnosis.host_evidence import with_host_evidence
from vguard.diagnosis.lines import LogLine, read_line
from vguard.diagnosis.start_log import StartLog
from vguard.diagnosis.verdict import judge, judge_saved

_BLOCK = 2**18
_KEPT = 2**16  # of each end of an overlong line. The figures of a scheduler dump stand at its end
_MAX_SHAPES = 2048
_VARYING = b"0123456789abcdef"

_ROUTINE = re.compile(rb"(?:INFO|DEBUG) \d\d-\d\d [\d:]+ \[[\w/]+$")

_ACCESS, _STATS, _REQUEST, _ADDED = " HTTP/1.", "Avg prompt throughput", "Received request ", "Added request "
_ABORTED = "Aborted request"
_OUTPUT, _DETAILS = "Generated response ", " details: prompt: "
_WORK = re.compile(r" (\d\d):(\d\d):(\d\d)[.,\d]* \[[\w/]{1,80}\.py:\d+\] ((?:Added|Aborted) request[^\n\"]{0,100})")
_COMPLETED = re.compile(
    r"POST /(?:[\w./-]*/)?(?:completions|embeddings|responses|messages|transcriptions|translations|generate|score"
    r'|rerank|pooling|classify|embed|invocations)(?:\?\S*)? HTTP/1\.\d(?:\S{0,12}")? \S{0,12}?2\d\d\b'
)
_SERVED = re.compile(r" - \S{1,20}[A-Z] /")  # uvicorn's line, and not an HTTP client's
_COMMONEST = '/completions HTTP/1.1" 200'
_THROUGHPUT = re.compile(
    r"Avg prompt throughput: ([\d.]+) tokens/s, Avg generation throughput: ([\d.]+) tokens/s, Running: (\d{1,9}) reqs"
)
_QUEUE = re.compile(r"(?:Waiting|Pending): (\d+) reqs.*?KV cache usage: ([\d.]+)")
_HANG_LINES = 4  # equal throughput lines, with work and without tokens
_HANG_SECONDS = 330  # of requests coming and going after the last throughput line: longer than vLLM lets a step take
_DAY = 86400


def _count_if_all_traffic(text: str) -> int:
    """The number of lines, if they are only the access log and throughput lines, as by default; else 0."""
    if any(word in text for word in (_REQUEST, "Error:", _OUTPUT, _DETAILS)):
        return 0
    count = text.count("\n")
    return count if text.count(_ACCESS) + text.count(_STATS) == count else 0


class LogScanner:
    """Not thread-safe."""

    def __init__(self, *, one_start: bool = False) -> None:
        """With `one_start`, no line can begin another: a banner on stdout may be read after a crash on stderr."""
        self._one_start = one_start
        self.completed_requests = 0
        self._start = StartLog()
        self._live = False  # the supervisor has seen this start serve
        self._partial: dict[int, bytes] = {}
        self._number = 1  # of the next line
        self._idle_shapes: set[bytes] = set()  # lines that meant nothing, without their numbers and ids
        self._standstill: dict[str, tuple[tuple[str, ...], int]] = {}
        self._unanswered_since: int | None = None  # the time of day of the first request after a standstill
        self._last_failure: Diagnosis | None = None
        self._failures: Counter[Cause] = Counter()
        self._earlier_milestones = 0
        self._earlier_alarms = 0

    @property
    def figures(self) -> LoggedFigures:
        return self._start.figures

    @property
    def stage(self) -> str | None:
        return None if self._live else self._start.stage

    @property
    def milestones(self) -> int:
        return self._earlier_milestones + self._start.milestones

    @property
    def alarms(self) -> int:
        return self._earlier_alarms + self._start.alarms

    @property
    def is_up(self) -> bool:
        """The log itself says that the start is complete. For launches that cannot be asked."""
        return self._start.is_up

    @property
    def recovered(self) -> bool:
        """Whether a later start served after the last failure."""
        return self._last_failure is not None and self._start.has_served and not self._has_failed()

    def feed(self, chunk: bytes, stream: int = 0) -> None:
        for offset in range(0, len(chunk), _BLOCK):
            block = chunk[offset : offset + _BLOCK]
            partial = self._partial.get(stream, b"")
            end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1  # a progress bar ends its lines with \r alone
            if end:
                self._scan((partial + block[:end]).decode("latin-1"), stream)
                partial = b""
            partial += block[end:]
            self._partial[stream] = partial if len(partial) <= 2 * _KEPT else partial[:_KEPT] + partial[-_KEPT:]

    def skip(self, chunk: bytes, stream: int = 0) -> None:
        """Instead of `feed`: only the lines are counted."""
        self._number += chunk.count(b"\n")
        end = chunk.rfind(b"\n") + 1
        # The head of the line that goes on tells whose it is, and a prompt must not pass for vLLM's own words.
        partial = (b"" if end else self._partial.get(stream, b"")) + chunk[end : end + _KEPT]
        self._partial[stream] = partial[:_KEPT]

    def finish(self) -> None:
        """Reads the last lines, which had no newline."""
        for stream, partial in list(self._partial.items()):
            if partial:
                self.feed(b"\n", stream)

    def mark_serving(self) -> None:
        """vLLM answered /health for the first time."""
        self._live = self._one_start = True
        if self._start.death is None or not self._start.has_served:
            self._start.ready()

    def mark_alive(self) -> None:
        """The engine was just seen to work. A reported death takes two calls: one may rest on older progress."""
        if self._start.worked("supervisor"):
            self._start.ready()

    def diagnose(self, host: HostEvidence | None = None) -> Diagnosis:
        """The last failure. With a host, that the latest start failed is a fact."""
        if host is not None:
            verdict = judge(self._start, died=True, stuck=host.hang is not None, phase=host.phase)
            return with_host_evidence(verdict, host)
        latest = judge_saved(self._start)
        if latest.cause is not Cause.NONE:
            return latest
        return self._last_failure or replace(latest, phase=None)

    def earlier_failures(self) -> dict[Cause, int]:
        """How often each cause struck before the failure that `diagnose` reports."""
        reported = [self._last_failure.cause] if self._last_failure and not self._has_failed() else []
        return dict(self._failures - Counter(reported))

    def _has_failed(self) -> bool:
        return judge_saved(self._start).cause is not Cause.NONE

    def _scan(self, text: str, stream: int) -> None:
        """`text` is whole lines, one character for each byte."""
        if not text.isascii():
            text = text.replace("\xc2\xa0", " ")  # no-break spaces, in a log copied from a web page
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        if "\r" not in text and (count := _count_if_all_traffic(text)):
            self._count_traffic(text, self._number, 1)
            self._number += count
            return
        lines = text.split("\n")
        if "\r" in text:
            for offset, line in enumerate(lines):
                self._sift([part for part in line.split("\r") if part], self._number + offset, 0, stream, True)
        else:
            self._sift(lines[:-1], self._number, 1, stream, "Error:" in text)
        self._number += len(lines) - 1

    def _sift(self, lines: list[str], first: int, step: int, stream: int, has_errors: bool) -> None:
        others = [
            index
            for index, line in enumerate(lines)
            if (
                _ACCESS not in line
                and _ADDED not in line
                and _REQUEST not in line
                and _STATS not in line
                and _ABORTED not in line
            )
            or (has_errors and "Error:" in line)
        ]
        done = 0
        for index in others:
            line, number = lines[index], first + index * step
            if len(line) > 2 * _KEPT:
                line = line[:_KEPT] + line[-_KEPT:]
            data = line.encode("latin-1")
            shape = self._shape(data, number)
            if shape in self._idle_shapes:
                continue
            if done < index:
                self._read_traffic(lines[done:index], first + done * step, step)
            done = index + 1
            meant = [self._read(part, stream) for part in read_line(number, data.decode(errors="replace"))]
            if shape is not None and not any(meant):
                if len(self._idle_shapes) >= _MAX_SHAPES:
                    self._idle_shapes.clear()
                self._idle_shapes.add(shape)
        if done < len(lines):
            self._read_traffic(lines[done:], first + done * step, step)

    def _shape(self, line: bytes, number: int) -> bytes | None:
        """Equal for lines that mean the same. None if the meaning may depend on the lines before."""
        if (at := line.find(b".py:", 0, 400)) > 0 and _ROUTINE.search(line, max(at - 80, 0), at):
            # One of vLLM's INFO or DEBUG statements: its place and first words tell which, whatever data follows.
            return line[at : at + 10] + line[at + 10 : at + 44].translate(None, _VARYING)
        return line.translate(None, _VARYING) if len(line) < 600 and self._start.reader.is_idle(number) else None

    def _read_traffic(self, lines: list[str], first: int, step: int) -> None:
        text = "\n".join(lines)
        if _REQUEST in text or _OUTPUT in text or _DETAILS in text:  # prompts and answers can quote anything
            lines = [_ADDED if _REQUEST in line or _OUTPUT in line or _DETAILS in line else line for line in lines]
            text = "\n".join(lines)
        self._count_traffic(text, first, step)

    def _count_traffic(self, text: str, first: int, step: int) -> None:
        """`text` holds no prompt and no answer."""
        if _STATS in text:
            self._start.saw_traffic()
            self._read_stats(text, first, step)
        elif _ADDED in text or _SERVED.search(text):
            self._start.saw_traffic()
        if self._standstill:
            self._read_unanswered(text, first, step)
        completed = text.count(_COMMONEST)
        if completed != text.count("POST /"):
            completed = len(_COMPLETED.findall(text))
        if completed:
            self.completed_requests += completed
            self._start.answered(completed)

    def _read_stats(self, text: str, number: int, step: int) -> None:
        peak = counted = 0
        self._unanswered_since = None
        for stats in _THROUGHPUT.finditer(text):
            prompt, generation, running = stats.groups()
            engine = text[max(stats.start() - 5, 0) : stats.start()]  # the end of `Engine 000: `
            peak = max(peak, int(running))
            if generation == prompt == "0.0":
                number, counted = number + step * text.count("\n", counted, stats.start()), stats.start()
                self._read_standstill(text, number, engine, stats)
                continue
            self._standstill.clear()
            if self._start.worked(engine) and not self._one_start:
                self._next_start()
                self._start.saw_traffic()
        self._start.saw_running(peak)

    def _read_standstill(self, text: str, number: int, engine: str, stats: re.Match[str]) -> None:
        queue = _QUEUE.search(text, stats.end(), stats.end() + 300)
        if queue is None or stats[3] == queue[1] == "0" or len(self._standstill) > 1024:
            self._standstill.pop(engine, None)
            self._start.went_on(idle=queue is not None)
            return
        state = (stats[3], queue[2])  # a long prefill makes no tokens either, but it fills the cache
        before, count = self._standstill.get(engine, (state, 0))
        if before != state:
            self._start.went_on(idle=False)
        count = count + 1 if before == state else 1
        self._standstill[engine] = (state, count)
        self._start.stood_still(Evidence(number, text[stats.start() : queue.end()]), count >= _HANG_LINES)

    def _read_unanswered(self, text: str, number: int, step: int) -> None:
        """V1 logs one throughput line without tokens and then no more, so only the requests' times show a hang."""
        counted = 0
        for work in _WORK.finditer(text, text.rfind(_STATS) + 1):
            now = int(work[1]) * 3600 + int(work[2]) * 60 + int(work[3])
            if self._unanswered_since is None:
                self._unanswered_since = now
            elif _HANG_SECONDS <= (now - self._unanswered_since) % _DAY < _DAY // 2:  # more is a line out of order
                number, counted = number + step * text.count("\n", counted, work.start()), work.start()
                self._start.stood_still(Evidence(number, work[4]), too_long=True)

    def _read(self, line: LogLine, stream: int) -> bool:
        if _REQUEST in line.text[:200] or (line.level == "info" and line.text.startswith(("Request ", "Generated "))):
            return False
        opening = self._opening(line) if line.level == "info" else None
        if opening is not None:
            start = self._start
            over = start.stop is not None or start.death is not None
            if opening.startswith("engine"):  # the engines of one server start at their own pace
                again = start.has_served or (over and opening in start.opening_lines)
            elif opening == "any":  # each process of a start may print it
                again = start.stop is not None or (over and start.has_served)
            else:
                again = over or start.has_served or opening in start.opening_lines
            if again and not self._one_start:
                self._next_start()
            if len(self._start.opening_lines) < 1024:
                self._start.opening_lines.add(opening)
        meant = self._start.read(line, stream)
        orphan, self._start.orphan = self._start.orphan, None
        if orphan and not self._one_start:
            self._next_start()
            self._start.take(orphan, line, stream)
        return meant

    @staticmethod
    def _opening(line: LogLine) -> str | None:
        """Which of the lines that tell of a new start this is."""
        if markers.ENGINE_INIT.match(line.text):
            return f"engine {line.process.partition(' pid=')[0]}"
        if markers.EARLY.match(line.text) or markers.READY.match(line.text):
            return "any"
        banner = markers.BANNER.match(line.text)
        if banner is None or re.match(r"A(?:pi|PI)Server_\d", line.process):
            return None
        return banner[1][:12]

    def _next_start(self) -> None:
        diagnosis = judge_saved(self._start)
        if diagnosis.cause is not Cause.NONE:
            self._last_failure = diagnosis
            self._failures[diagnosis.cause] += 1
        self._earlier_milestones += self._start.milestones
        self._earlier_alarms += self._start.alarms
        self._standstill.clear()
        self._start = StartLog()
