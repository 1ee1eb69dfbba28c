"""The story that demo.sh tells: demo.py VLLM MODEL [ARGUMENTS OF VLLM]."""

import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import httpx
import psutil

VGUARD = str(Path(sys.executable).with_name("vguard"))
START_TIMEOUT = 900
TOOL = {
    "name": "send_postcard",
    "description": "Sends a postcard",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}, "text": {"type": "string", "maxLength": 80}},
        "required": ["city", "text"],
        "additionalProperties": False,
    },
}
PIECES_BEFORE_THE_KILL = 4


def tell(text: str) -> None:
    print(f"\n== {text}", flush=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def relay(guard: "subprocess.Popen[bytes]", log: Path, lines: "queue.Queue[str | None]") -> None:
    """vguard's lines go to the screen; everything goes to the log."""
    assert guard.stdout
    with open(log, "wb", buffering=0) as file:
        for line in guard.stdout:
            file.write(line)
            if line.startswith(b"vguard:"):
                print(text := line.decode().rstrip(), flush=True)
                lines.put(text)
    lines.put(None)


def wait_until_serving(lines: "queue.Queue[str | None]", log: Path) -> None:
    try:
        while (line := lines.get(timeout=START_TIMEOUT)) is not None:
            if line.startswith("vguard: serving"):
                return
    except queue.Empty:
        pass
    sys.exit(f"vLLM did not come up. Its log is in {log}")


def complete(port: int) -> None:
    body = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    answer = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=body, trust_env=False, timeout=120)
    answer.raise_for_status()
    print(f"{body['prompt']!r} -> {answer.json()['choices'][0]['text']!r}", flush=True)


def find_engine(guard: int) -> psutil.Process:
    tree = psutil.Process(guard).children(recursive=True)
    # Before 0.10.2 the engine has no title, but it holds the model, so it is the largest.
    return max(tree, key=lambda process: ("EngineCore" in " ".join(process.cmdline()), process.memory_info().rss))


def call_a_tool_through_a_kill(port: int, guard: int) -> None:
    body = {
        "messages": [{"role": "user", "content": "Send a postcard to Paris that says how the weather is."}],
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": TOOL["name"]}},
        "max_tokens": 200,
        "temperature": 0,
        "stream": True,
    }
    url, pieces = f"http://127.0.0.1:{port}/v1/chat/completions", list[str]()
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=START_TIMEOUT) as answer:
        for line in answer.raise_for_status().iter_lines():
            chunk = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {"choices": []}
            if "error" in chunk:
                sys.exit(f"The stream failed: {chunk['error']['message']}")
            for call in (call for choice in chunk["choices"] for call in choice["delta"].get("tool_calls") or ()):
                pieces.append(call["function"].get("arguments") or "")
                if len(pieces) == PIECES_BEFORE_THE_KILL:
                    print(f"So far: {TOOL['name']}({''.join(pieces)}")
                    engine = find_engine(guard)
                    tell(f"kill -9 {engine.pid}, the engine")
                    engine.kill()
    tell("The same stream, to its end")
    print(f"{TOOL['name']}({json.dumps(json.loads(''.join(pieces)))})", flush=True)


def main(vllm: str, model: str, *args: str) -> None:
    folder = Path(tempfile.mkdtemp(prefix="vguard-demo-"))
    log, port = folder / "vllm.log", free_port()
    env = {**os.environ, "VGUARD_VLLM": vllm, "VGUARD_STATE_DIR": str(folder)}
    words = ["--shield", "serve", model, "--host", "127.0.0.1", "--port", str(port), *args]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    tell(f"vguard {' '.join(words)}\n   (vLLM's own output goes to {log})")
    guard = subprocess.Popen(
        [VGUARD, *words], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    lines: queue.Queue[str | None] = queue.Queue()
    reader = threading.Thread(target=relay, args=(guard, log, lines), daemon=True)
    reader.start()
    try:
        wait_until_serving(lines, log)
        tell("A completion")
        complete(port)
        tell("A streamed tool call")
        call_a_tool_through_a_kill(port, guard.pid)
        tell("vguard status")
        subprocess.run([VGUARD, "status"], env=env, check=False)
        tell("SIGTERM")
    finally:
        guard.terminate()
        status = guard.wait()
        reader.join()
    sys.exit(status)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
