"""Resuming a stream that a crash has cut."""
