"""The files in which vLLM's watchdog dumps the stacks of a process that stands still: utils/watch_dog.py. Pure."""

import re

from vguard.core.launch import Launch

DUMP_FILE = re.compile(r"VLLM_STACK_DUMP_for_(?P<name>\w{1,40})_(?P<pid>[0-9]{1,9})\.log")
# It also dumps when it is asked to stop, which says nothing of a stall.
STALL_HEADING = re.compile(r"^>>> Call stack dump #\d+ at (?P<when>[\w :]{1,40}) due to feed timeout$", re.MULTILINE)
MAIN_THREAD = re.compile(r"^--- \(Main\)thread \d+ ---\n(?P<stack>(?: .*\n)+)", re.MULTILINE)


def dump_folder(launch: Launch) -> str | None:
    """None while the watchdog is off."""
    config = launch.get("--watchdog-config")
    folder = config.get("dump_dir") if isinstance(config, dict) else None
    return folder if isinstance(folder, str) and folder else None
