"""The benchmarks behind scripts/bench.sh.

Each part is a module that `command.py` lists. Its `measure(effort)` returns figures that fit in JSON, and `TRIALS` is
its default effort. Its `TABLES` maps each of its places in docs/benchmarks.md to the function that makes the table.
"""
