"""Every kind of stream, cut at every kind of place and carried through a real kill, equals the uncut stream."""

import asyncio
import json
import random
import re

import openai
import pytest

from tests.real.resume.kinds import NAME, PROSE, STOP, THINKING, Clients, kinds_for
from tests.real.resume.server import behind_the_shield, cutting, serving
from tests.support import wait_for
from tests.support.real import START_TIMEOUT, engine_of
from vguard.shield.streams.journal import ENTRIES, HEADER

pytestmark = pytest.mark.real

PENALTIES = "presence and frequency"
NEW_ROUTES = ("response", "response with calls", "response in JSON", "message", "message with calls")
# What fails on each release without vguard too. The newer CPU builds lack the kernel that `echo` needs.
LACKS = {
    "0.8.1": (*NEW_ROUTES, "required tool", "echo"),
    "0.9.0": (*NEW_ROUTES, "echo", "required tool"),  # the last only with a reasoning parser
    "0.10.2": NEW_ROUTES,
    "0.35.0": ("echo",),
    "0.36.0": ("echo",),
}


def server(version, tool_parser, reasoning_parser, sees=False, marks=pytest.mark.thorough):
    return pytest.param(version, tool_parser, reasoning_parser, sees, marks=marks)


@pytest.mark.parametrize(
    ("real", "tool_parser", "reasoning_parser", "sees"),
    [
        server("0.36.0", "hermes", "qwen3", marks=()),
        server("0.36.0", "llama3_json", "deepseek_r1", sees=True),
        server("0.35.0", "pythonic", "qwen3"),
        server("0.35.0", "hermes", "granite"),
        server("0.10.2", "hermes", "deepseek_r1", sees=True),
        server("0.9.0", "hermes", "qwen3"),
        server("0.8.1", "hermes", None),
    ],
    indirect=["real"],
)
def test_streams_are_resumed(tmp_path, real, tool_parser, reasoning_parser, sees):
    """One test, because a start costs more than all that follows it."""
    arguments = ("--enable-auto-tool-choice", "--tool-call-parser", tool_parser)
    arguments += ("--reasoning-parser", reasoning_parser) if reasoning_parser else ()
    lacks = (*LACKS[real.version], *(() if sees else ("image",)))
    lacks += ("named tool",) if reasoning_parser == "granite" else ()  # uncut too, it runs on to the token limit
    kinds = {name: kind for name, kind in kinds_for(tool_parser, reasoning_parser).items() if name not in lacks}

    with serving(tmp_path, real, *arguments, sees=sees) as running:
        wait_for(lambda: running.status()["resumes"], "the status")
        assert (running.status()["resumes"], running.status()["resumes_reason"]) == ("all", None)
        failures = []
        uncut = asyncio.run(cut_everywhere(running, kinds, reasoning_parser, failures))
        kinds = {name: kinds[name] for name in uncut}
        asyncio.run(refuse_what_would_differ(running, kinds["prose"]))
        asyncio.run(ignore_a_client_that_asks_for_a_resume(running))
        answers = asyncio.run(read_through_a_kill(running, kinds, tmp_path / "hold"))
        failures += [
            (name, "killed", *difference(answers[name], uncut[name])) for name in kinds if answers[name] != uncut[name]
        ]
        assert not failures, "\n".join(map(repr, failures))
        wait_for(lambda: running.status()["shield"]["continued"] == len(kinds), "the counts")
        assert running.status()["shield"]["streams_lost"] == 0


async def read_all(clients, kinds, headers=lambda name: None, on_event=lambda name: None):
    def read(name):
        return clients.read(kinds[name], headers(name), lambda: on_event(name))

    return dict(zip(kinds, await asyncio.gather(*map(read, kinds), return_exceptions=True), strict=True))


def deaths_in(events):
    """For each token, all deltas up to it, and the cut that a death after it would be: the next event never comes."""
    deltas = []
    for cut, event in enumerate(events):
        yield cut, list(deltas)
        if event.startswith(ENTRIES):
            entries = json.loads(b"[%b]" % event.removeprefix(ENTRIES).partition(b"\n")[0])
            for delta in (entry[2] for entry in entries if isinstance(entry[2], list)):
                yield cut, list(deltas)
                deltas.append(delta)


def places_in(events, reasoning_parser, has_stop):
    """The kinds of place in a stream with logprobs, each with the cuts that fall there."""
    places, end_of_reasoning = {}, THINKING[reasoning_parser][1]
    for cut, deltas in deaths_in(events):
        spelt = "".join(delta[3][0][0][3] for delta in deltas).replace("Ġ", " ")  # with what vLLM holds back

        def is_inside(before, text, spelt=spelt):
            return any(spelt.endswith(before + text[:size]) for size in range(1, len(text)))

        fits = {
            "before the first token": not deltas,
            "inside a character": not has_stop and deltas[1:] and not deltas[-1][2] and not deltas[-1][4],
            "inside a name": is_inside(NAME[:3], NAME[3:]),
            "inside arguments": is_inside("rich", " am See"),
            "inside a stop string": is_inside(PROSE[-6:], STOP),
            "in the end of the reasoning": reasoning_parser and is_inside("first.", end_of_reasoning + " "),
            "after the last token": deltas and deltas[-1][4],
        }
        for place in (place for place, fit in fits.items() if fit):
            places.setdefault(place, []).append(cut)
    return places


async def cut_everywhere(running, kinds, reasoning_parser, failures):
    """Returns the uncut answers."""
    chance = random.Random(17)
    async with cutting(running) as (cutter, url):
        clients, labels = Clients(url), {name: str(number) for number, name in enumerate(kinds)}
        uncut = await read_all(clients, kinds, lambda name: {"Cuts": labels[name]})
        failures += [(name, "uncut", answer) for name, answer in uncut.items() if isinstance(answer, Exception)]
        kinds = {name: kind for name, kind in kinds.items() if not isinstance(uncut[name], Exception)}
        message = uncut["calls"]["choices"][0]["message"]
        names = [call["function"]["name"] for call in message["tool_calls"] or ()]
        has_reasoning = bool(message.get("reasoning") or message.get("reasoning_content"))
        # Granite's parser, whose end of reasoning is several tokens long, hands nothing on to a tool parser.
        if (names, has_reasoning) != ([NAME] * 2 * (reasoning_parser != "granite"), bool(reasoning_parser)):
            failures.append(("the parsers did not find what was dictated", message))

        events = {name: cutter.carried[labels[name]].events for name in kinds}
        plans, covered = [], set()
        for name in ("calls with logprobs", "stop string"):
            for place, cuts in places_in(events[name], reasoning_parser, "stop" in kinds[name].fields).items():
                plans.append((name, chance.choice(cuts)))
                covered.add(place)
        if len(covered) != 6 + bool(reasoning_parser):
            failures.append(("not all places were found", covered))
        plans += [("response", 2)] if "response" in kinds else []  # it has events before the first token
        for name, count in ((name, len(each)) for name, each in events.items()):
            # The second cut falls before or after the end of what is written again.
            plans += [(name, chance.randrange(count * 2 // 3, count - 2), chance.randrange(1, count))]
            plans += [(name, chance.randrange(1, count))]

        numbered = {" ".join(map(str, (f"cut{number}", *plan[1:]))): plan[0] for number, plan in enumerate(plans)}
        answers = await read_all(clients, {cuts: kinds[name] for cuts, name in numbered.items()}, lambda c: {"Cuts": c})
        await clients.close()
    for cuts, name in numbered.items():
        if answers[cuts] != uncut[name]:
            failures.append((name, cuts, *difference(answers[cuts], uncut[name])))
    # A stream that is run again from its start would be equal too.
    with_journal = {name for cuts, name in numbered.items() if any(cutter.carried[cuts.split()[0]].journals)}
    keeps_output = "message" in kinds  # the releases that have that route
    failures += [(name, "no journal") for name in set(kinds) - with_journal if name != PENALTIES or keeps_output]
    return {name: uncut[name] for name in kinds}


def difference(answer, uncut):
    """The first parts that differ."""
    if isinstance(answer, dict) and isinstance(uncut, dict) and answer.keys() == uncut.keys():
        answer, uncut = [answer[name] for name in uncut], list(uncut.values())
    if isinstance(answer, list) and isinstance(uncut, list) and len(answer) == len(uncut):
        return next(difference(one, other) for one, other in zip(answer, uncut, strict=True) if one != other)
    return repr(answer)[:500], repr(uncut)[:500]


async def refuse_what_would_differ(running, kind):
    changes = {
        "its prompt is no longer the same": lambda body: body.replace(b"Weather?", b"Whether?"),
        "its tokens no longer give the same text": lambda body: re.sub(rb'\],"[ \w<]', b'],"~', body, count=1),
        "differs from what was already sent": lambda body: body.replace(
            b'"include_usage"', b'"continuous_usage_stats":true,"include_usage"'
        ),
    }
    async with cutting(running) as (cutter, url):
        clients = Clients(url)
        for why, cutter.tamper in changes.items():
            with pytest.raises(openai.APIError, match=why):
                await clients.read(kind, {"Cuts": "changed 6"})
        await clients.close()


async def ignore_a_client_that_asks_for_a_resume(running):
    session, key = behind_the_shield(running)
    request = {"prompt": "Once", "max_tokens": 3, "temperature": 0, "stream": True}
    async with session:
        async with session.post("/v1/completions", json=request, headers={HEADER: f"{key} 0"}) as answer:
            assert ENTRIES in await answer.read()
        async with session.post("/v1/completions", json=request, headers={HEADER: f"{key[1:]} 0"}) as answer:
            assert (answer.status, ENTRIES in await answer.read()) == (200, False)
    # Even with the key, the shield passes on no header of that name but its own.
    answer = running.client.post("/v1/completions", json=request, headers={HEADER: f"{key} 5"})
    assert (answer.status_code, ENTRIES in answer.content) == (200, False)
    assert key not in running.stdout + running.stderr + json.dumps(running.status())


async def read_through_a_kill(running, kinds, hold):
    clients, begun = Clients(running.url), set()
    hold.write_text("18")
    reading = asyncio.ensure_future(read_all(clients, kinds, on_event=begun.add))

    def all_are_held():
        count = hold.with_suffix(".count")
        held = count.exists() and count.read_text() == str(sum(kind.choices for kind in kinds.values()))
        return reading.done() or (held and begun == set(kinds))

    await asyncio.to_thread(wait_for, all_are_held, "all streams to be under way", START_TIMEOUT)
    engine_of(running).kill()
    hold.unlink()
    answers = await reading
    await clients.close()
    return answers
