import asyncio
import io
import json
import wave

import httpx
import pytest

from tests.nvml.launches import launch_with
from vguard.core.launch import Endpoint
from vguard.core.samples import ProbeOutcome
from vguard.engine.probes.token_probe import TokenProbe
from vguard.launch.read import read_command
from vguard.releases.known import NEWEST

OK = (200, {})
# As 0.8 answers on a route that its model lacks.
UNSUPPORTED = (200, {"object": "error", "message": "The model does not support this API", "code": 400})


class Server:
    def __init__(self, routes, options=None, keys=(), others=(404, {})):
        self.routes, self.others, self.requests = routes, others, []
        client = httpx.AsyncClient(base_url="http://vllm", transport=httpx.MockTransport(self.serve))
        self.probe = TokenProbe(client, launch_with(options), Endpoint(api_keys=keys))

    def serve(self, request):
        self.requests.append(request)
        reply = self.routes.get(request.url.path, self.others if request.method == "POST" else (404, {}))
        status, body = reply(request) if callable(reply) else reply
        return httpx.Response(status, json=body)

    def ask(self, rank=None):
        self.requests.clear()
        return asyncio.run(self.probe.ask(rank))

    @property
    def posts(self):
        return [request for request in self.requests if request.method == "POST"]


def test_one_token_with_the_key_and_the_served_name():
    models = (200, {"data": [{"id": "base"}, {"id": "adapter"}]})
    server = Server({"/v1/completions": OK, "/v1/models": models}, keys=("first", "second"))
    assert server.ask().outcome is ProbeOutcome.SERVED
    (post,) = server.posts
    assert json.loads(post.content) == {
        "model": "base",
        "prompt": [1],
        "max_tokens": 1,
        "temperature": 0,
        "stream": True,
    }
    assert post.headers["Authorization"] == "Bearer first"
    server.ask()
    assert len(server.requests) == 1, "what the server lacks is not asked for again"


def test_the_launch_gives_the_name_if_the_server_does_not():
    server = Server({"/v1/completions": OK}, {"--served-model-name": ["a", "b"], "--skip-tokenizer-init": True})
    server.ask()
    body = json.loads(server.posts[0].content)
    assert (body["model"], body["prompt"]) == ("a", [1])


@pytest.mark.parametrize(("options", "prompts"), [({}, [[1], "ping"]), ({"--tokens-only": True}, [[1]])])
def test_text_is_tried_only_if_a_token_id_is_refused_and_there_is_a_tokenizer(options, prompts):
    server = Server({"/v1/completions": (400, {})}, options)
    server.ask()
    assert [json.loads(post.content)["prompt"] for post in server.posts if "completions" in post.url.path] == prompts


def test_an_opened_stream_is_reported_and_an_error_inside_it_is_a_failure():
    opened = []
    error = httpx.Response(200, text='data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n')
    serve = httpx.MockTransport(lambda request: error if request.method == "POST" else httpx.Response(404))
    probe = TokenProbe(httpx.AsyncClient(base_url="http://vllm", transport=serve), launch_with(), Endpoint())
    assert asyncio.run(probe.ask(None, lambda: opened.append(1))).outcome is ProbeOutcome.FAILED
    assert opened == [1]


@pytest.mark.parametrize("others", [(404, {}), (400, {}), (501, {}), UNSUPPORTED])
@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("/v1/embeddings", b'"input"'),
        ("/score", b'"text_2"'),
        ("/classify", b'"input"'),
        ("/pooling", b'"input"'),
        ("/v1/audio/transcriptions", b'name="file"'),
    ],
)
def test_the_route_that_fits_the_model_is_found_and_kept(route, field, others):
    server = Server({route: OK}, others=others)
    assert server.ask().outcome is server.ask().outcome is ProbeOutcome.SERVED
    (post,) = server.posts
    assert post.url.path == route
    assert field in post.content


def test_the_recording_is_a_sound_file():
    server = Server({"/v1/audio/transcriptions": OK})
    server.ask()
    content = server.posts[-1].content
    with wave.open(io.BytesIO(content[content.index(b"RIFF") :])) as sound:
        assert (sound.getframerate(), sound.getnframes()) == (16000, 8000)


@pytest.mark.parametrize(
    ("reply", "outcome", "detail"),
    [
        ((400, {"message": "secret"}), ProbeOutcome.REFUSED, "400"),
        ((401, {}), ProbeOutcome.REFUSED, "401; vguard knows only a key"),
        ((404, {}), ProbeOutcome.REFUSED, "404"),
        ((429, {}), ProbeOutcome.REFUSED, "429"),
        ((307, {}), ProbeOutcome.REFUSED, "307"),
        ((500, []), ProbeOutcome.FAILED, "500"),
        ((200, {"error": {"code": 500}}), ProbeOutcome.FAILED, "500"),
        ((503, {}), ProbeOutcome.UNAVAILABLE, "503"),
        ((503, {"error": "The model is currently scaling. Please try again later."}), ProbeOutcome.ASLEEP, ""),
    ],
)
def test_answers(reply, outcome, detail):
    answer = Server({"/v1/completions": reply}).ask()
    assert answer.outcome is outcome
    assert detail in answer.detail
    assert "secret" not in answer.detail


@pytest.mark.parametrize(
    ("routes", "options"),
    [
        ({"/is_sleeping": (200, {"is_sleeping": True})}, {}),
        ({"/is_sleeping": (200, {"is_sleeping": False}), "/is_paused": (200, {"is_paused": True})}, {}),
        ({"/health_generate": (503, {"reason": "sleeping"})}, {"--enable-sleep-mode": True}),
    ],
)
def test_a_sleeping_engine_gets_no_request(routes, options):
    server = Server(routes, options)
    assert server.ask().outcome is asyncio.run(server.probe.check_loop(1)).outcome is ProbeOutcome.ASLEEP
    assert server.posts == []


@pytest.mark.parametrize(("connector", "is_asked"), [("P2pNcclConnector", False), ("NixlConnector", True)])
def test_one_half_of_a_disaggregated_pair(connector, is_asked):
    config = {"kv_connector": connector, "kv_role": "kv_consumer"}
    server = Server({"/v1/completions": OK}, {"--kv-transfer-config": config})
    assert server.ask().outcome is (ProbeOutcome.SERVED if is_asked else ProbeOutcome.REFUSED)
    assert bool(server.posts) == is_asked


@pytest.mark.parametrize(
    "words",
    ["--enable-sleep-mode", """--kv-transfer-config '{"kv_connector":"P2pNcclConnector","kv_role":"kv_producer"}'"""],
)
def test_a_shell_around_the_command_does_not_hide_that_a_request_could_do_harm(words):
    launch = read_command(["bash", "-c", f"vllm serve m {words}"], {}, NEWEST)
    server = Server({"/v1/completions": OK, "/health_generate": (503, {"reason": "sleeping"})}, launch.options)
    assert launch.given("--port"), "so it is probed"
    server.ask()
    assert server.posts == []


def test_a_rank_that_the_server_rejects_is_left_out():
    server = Server({"/v1/completions": lambda r: (400, {}) if r.headers.get("X-data-parallel-rank") == "5" else OK})
    assert server.ask("1").outcome is ProbeOutcome.SERVED
    assert server.posts[0].headers["X-data-parallel-rank"] == "1"
    assert server.ask("5").outcome is ProbeOutcome.SERVED


def test_a_failed_forward_pass_counts_only_once_one_has_worked():
    server = Server({})

    def check(status, reason=None):
        server.routes["/health_generate"] = (status, {"reason": reason})
        answer = asyncio.run(server.probe.check_loop(1))
        return answer and answer.outcome

    assert check(503, "probe_failed") is None
    assert check(503, "probe_timeout") is ProbeOutcome.FAILED
    assert check(200) is ProbeOutcome.SERVED
    assert check(503, "probe_failed") is ProbeOutcome.FAILED
