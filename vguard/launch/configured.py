"""A launch that remembers what its --config file held, so that editing and masking need no second look at the file."""

from dataclasses import dataclass, field

from vguard.launch.words import Word
from vguard.model.launch import Launch


@dataclass(frozen=True)
class ConfiguredLaunch(Launch):
    config: tuple[Word, ...] = field(default=(), repr=False)


def config_words(launch: Launch) -> tuple[Word, ...]:
    return launch.config if isinstance(launch, ConfiguredLaunch) else ()
