"""A stand-in for vLLM that starts in a tenth of a second and fails the way the real one was measured to.

Like vLLM it is an API server, an engine and, with `-tp`, workers that map files in /dev/shm. The server exits with
status 0 when the engine dies; the engine outlives a killed server; `/health` says 200 while the engine is frozen;
SIGTERM to the server alone waits for ever for an open stream; a socket file left behind blocks the start.
As 0.8 and 0.9, it never notices that its engine has died: `/health` stays 200 and requests wait. As 0.8, the same goes
for a worker. It loads plugins, and its workers call `WorkerWrapperBase.init_device` before it serves.

`standin.script(first, second, ...)` says what each start does; the last entry repeats. All keys are optional:

    when         a Python expression over `arg("--flag")` and `env`; while it is false the start is healthy
    start_log    lines printed before it serves or fails
    hold         wait before serving, until `standin.release()`
    fail         an ending, instead of serving
    crash        an ending, at the first completion request; or, with `after_health: N`, at the Nth `/health`
    ignore_term  every process ignores SIGTERM
    daemon       leave a double-forked process in a session of its own, as Ray does
    plugin       the name of a module in this folder; its `setup(server)` runs before the socket listens

vguard's canary is no completion request here, and is recorded in `canaries.jsonl`.

An ending is `{"log": [...], "stderr": [...], "ends": "exit 0"}`. `ends` may be any `exit N`, a signal's name, or
`never` (the server stays, and `/health` gives 503). `standin.crash(ending)` plays one on the running server.
A plug-in may replace entries of `server.routes`, and finds its own keys in `server.step`.
"""
