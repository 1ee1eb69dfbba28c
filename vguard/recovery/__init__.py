"""From a cause, a launch and its history to the next launch, or to giving up. Pure."""
