"""From a log and what was seen of the host to a cause. Pure."""
