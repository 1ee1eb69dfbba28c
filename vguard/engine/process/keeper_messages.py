"""What vguard and the keeper say to each other. The first order is `RunCommand` or `Adopt`."""

from typing import NamedTuple

from vguard.messages import MessageCodec


class RunCommand(NamedTuple):
    """Start vLLM. Answered with `CommandStarted` or `CommandFailed`."""

    command: tuple[str, ...]
    env: dict[str, str]
    output: tuple[int, int]  # the descriptors that become its stdout and stderr
    handed: tuple[int, ...]  # descriptors that it inherits, and that the keeper then closes
    shm_before: tuple[int, ...]  # the inodes that were in /dev/shm before this start


class Adopt(NamedTuple):
    """Take over a running tree whose keeper was killed. Answered with `Adopted`."""

    members: tuple[tuple[int, int], ...]  # pid and start time
    session: int
    shm_before: tuple[int, ...]


class OwnFiles(NamedTuple):
    """These files in /dev/shm belong to the tree."""

    inodes: tuple[int, ...]


class LeaveRunning(NamedTuple):
    """Exit without killing the tree or removing its files."""


class CommandStarted(NamedTuple):
    pid: int


class CommandFailed(NamedTuple):
    errno: int


class Adopted(NamedTuple):
    pass


class ChildEnded(NamedTuple):
    pid: int
    status: int  # negative for a signal


KeeperOrder = RunCommand | Adopt | OwnFiles | LeaveRunning
KeeperReport = CommandStarted | CommandFailed | Adopted | ChildEnded
ORDERS: MessageCodec[KeeperOrder] = MessageCodec(RunCommand, Adopt, OwnFiles, LeaveRunning)
REPORTS: MessageCodec[KeeperReport] = MessageCodec(CommandStarted, CommandFailed, Adopted, ChildEnded)
