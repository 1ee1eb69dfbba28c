"""The benchmark behind scripts/bench.sh."""
