"""vguard's exit statuses, and the error that ends a command with one."""

OK = 0
USAGE = 2
NOT_SERVING = 3
TRY_LATER = 75  # EX_TEMPFAIL
HOPELESS = 78  # EX_CONFIG
NOT_FOUND = 127


class Refusal(Exception):
    """Ends the command with a message that names the cause and the fix, and no traceback."""

    def __init__(self, message: str, status: int = USAGE) -> None:
        super().__init__(message)
        self.status = status
