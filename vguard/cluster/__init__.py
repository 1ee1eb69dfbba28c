"""Ray, and the ranks of several nodes."""
