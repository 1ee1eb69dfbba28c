"""The optional front door: a proxy that carries requests across vLLM's restarts.

Pure policy: access, jobs, deaths, recipe, transcript, stream, quarantine, placement.
The proxy's process: process, proxy, admission, upstream, client, exchange, websocket.
The supervisor's side, which never imports aiohttp: link, relay.
"""
