"""The shield in front of real vLLM, without hooks. The clients use the openai package, with retries off."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import wait_for
from tests.support.guard import Guard
from tests.support.real import START_TIMEOUT, titled

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("shield")]  # they share one vLLM

KEY = "sesame-1234"
TOKENS = 48
PROMPTS = [
    "Once upon a time",
    "日本語の文章：今日は天気がいいですね。今日は天気がいいですね。今日は",  # noqa: RUF001
    "🙂🚀🙂🚀🙂🚀🙂🚀🙂🚀🙂🚀",
    "Count: one, two, three,",
    "Tell a long story.",
    "Repeat this ten times: 🙂🚀 日本語 🙂🚀 日本語",
    "请用中文介绍北京。",
    "List the planets.",
]


def request_of(number):
    """Clients 0 to 7 stream and 8 to 15 do not; four of each use chat."""
    prompt = PROMPTS[number % 8]
    fields = {"model": "m", "temperature": 0, "max_tokens": TOKENS}
    fields |= {"messages": [{"role": "user", "content": prompt}]} if number % 8 >= 4 else {"prompt": prompt}
    if number % 4 == 3:  # vLLM holds text back for these
        fields["stop"] = [" eighteen, nineteen", "never ever said"]
    else:
        fields["extra_body"] = {"ignore_eos": True}
    return fields


async def ask(client, number, progress):
    """The text, why it ended, and the usage."""
    fields = request_of(number)
    chat = "messages" in fields
    create = (client.chat.completions if chat else client.completions).create
    if number >= 8:
        answer = await create(**fields)
        (choice,) = answer.choices
        text, finish, usage = choice.message.content if chat else choice.text, choice.finish_reason, answer.usage
    else:
        chunks = []
        async for chunk in await create(**fields, stream=True, stream_options={"include_usage": True}):
            chunks.append(chunk)
            progress[number] += 1
        assert len({chunk.id for chunk in chunks}) == 1
        choices = [chunk.choices[0] for chunk in chunks[:-1]]
        text = "".join((choice.delta.content or "") if chat else choice.text for choice in choices)
        (finish,), usage = [choice.finish_reason for choice in choices if choice.finish_reason], chunks[-1].usage
    return text, finish, usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


async def drive(running):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=f"{running.url}/v1", api_key=KEY, max_retries=0, timeout=900, http_client=http)
    progress = [0] * 16
    uncut = await asyncio.gather(*(ask(client, number, progress) for number in range(16)))
    assert sum(any(len(letter.encode()) > 2 for letter in text) for text, *_ in uncut[:8]) >= 2
    results, killing = [], True

    async def keep_asking(number):
        while killing:
            results.append((number, await ask(client, number, progress)))

    clients = asyncio.gather(*map(keep_asking, range(16)))
    for kill in (1, 2, 3):
        await asyncio.to_thread(running.wait_until_serving, kill, START_TIMEOUT)
        # The first two kills cut every stream. After the second, requests are tried one at a time.
        goal, deadline = sum(progress) + (8 * 9 if kill < 3 else 7), time.monotonic() + START_TIMEOUT
        while sum(progress) < goal and not clients.done():
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)
        (engine,) = titled(running, "EngineCore")
        engine.kill()
    killing = False
    await clients
    await client.close()
    return uncut, results


@pytest.fixture(scope="module")
def running(tmp_path_factory, real):
    guard = Guard(tmp_path_factory.mktemp("shield"), real.executable)
    arguments = (*real.ARGS, "--served-model-name", "m", "--api-key", KEY)
    try:
        started = guard.serve(*arguments, options=("--shield", "--no-hooks"), model=real.smol, env=real.QUICK)
        started.wait_until_serving(timeout=START_TIMEOUT)
        yield started
    finally:
        guard.clean_up()


def test_sixteen_clients_see_no_failure_through_three_kills(running):
    assert running.complete().status_code == 401

    uncut, results = asyncio.run(drive(running))

    assert {number for number, _ in results} == set(range(16))
    for number, result in results:
        assert result == uncut[number], number
    wait_for(lambda: running.status()["shield"]["continued"] >= 8, "the counts")
    status = running.status()
    print(len(results), "requests;", status["shield"], *uncut[:8], sep="\n")
    assert (status["restarts"], status["shield"]["quarantined"]) == (3, 0)
    assert status["shield"]["replayed"] >= 8
    # A stream that is run again from its start would also compare equal, but would not have asked for this.
    assert '"POST /detokenize HTTP/1.1" 200' in running.stdout
    assert '127.0.0.1:0 - "POST /v1/chat/completions' in running.stdout  # the client's address


def test_many_requests_with_a_field_that_crashes_the_engine_do_not_keep_the_others_from_being_served(running):
    def ask(number):
        body = {"model": "m", "prompt": f"Story number {number}:", "max_tokens": 8, "temperature": 0}
        body |= {"stream": number % 4 < 2}
        if number % 2:  # the CPU build of these tests lacks the kernel for it
            body["min_tokens"] = 2 + number % 5
        return running.client.post(
            "/v1/completions", json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=900
        )

    def outcome(answer):
        return "refused" if "request_quarantined" in answer.text else "failed" if '"error"' in answer.text else "served"

    before = len(running.said("vguard: cause:"))
    with ThreadPoolExecutor(22) as pool:
        assert list(map(outcome, pool.map(ask, range(22)))) == ["served", "refused"] * 11
    assert [ask(number).status_code for number in (100, 101)] == [200, 422]
    running.wait_for_line("no restart is spent")
    print(*running.lines, sep="\n")
    # Three, or one more on a machine so slow that the first trial ends before it reaches such a request.
    assert len(running.said("vguard: cause:")) - before in (3, 4)
    assert "/v1/completions with `min_tokens`" in running.guard.run("incidents", "last").stdout
    assert [entry["fields"] for entry in running.status()["quarantine"]] == [["min_tokens"]]
    assert running.stop() == 0
