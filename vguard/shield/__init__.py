"""An optional proxy on the public port that carries requests across vLLM's restarts.

The modules at this level run in the supervisor, which enters through `handle`; none of them imports aiohttp.
`proxy/` runs in a process of its own. It uses `protocol/` to read requests and answers, and `streams/` to resume them.
"""
