"""The proxy's own process: it holds, replays and quarantines requests."""
