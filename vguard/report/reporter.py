"""What every listener to the supervisor looks like."""

from vguard.core.status import Notice, Status


class Reporter:
    """All methods run on the supervisor's loop, so none may block. Text arrives with secrets already masked."""

    async def start(self) -> None:
        """Before vLLM's first start. A failure is reported, and vLLM starts all the same."""

    def show(self, status: Status) -> None:
        """At each change, and about once a second for as long as the loop turns."""

    def notify(self, notice: Notice) -> None:
        """At each incident, recovery and give-up, and as a warning begins and ends."""

    async def close(self) -> None:
        """Before vguard exits, after the last `show`. It is given a few seconds."""
