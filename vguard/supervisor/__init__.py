"""A pure state machine, and the loop and watchers that act for it."""
