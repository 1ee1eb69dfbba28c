import pytest

from vguard.core.version import parse_version
from vguard.launch.edit import command_line, environment
from vguard.launch.endpoint import endpoint
from vguard.launch.read import read_command, read_serve
from vguard.shield import placement
from vguard.shield.config import CorsConfig, ServerTraits, TlsConfig


def launch(*words, version="0.35.0", **env):
    return read_serve("vllm", ["m", *words], env, parse_version(version))


def as_run(given, address):
    """The launch as vLLM will read it."""
    placed = given.with_changes(placement.moves(given, address))
    return read_serve("vllm", command_line(placed)[2:], environment(placed), given.version)


@pytest.mark.parametrize(
    ("given", "mode", "reason"),
    [
        (launch(), "observe", "observe mode"),
        (launch("--headless"), "act", "headless"),
        (launch("--grpc"), "act", "gRPC"),
        (launch("--port", "0"), "act", "port 0"),
        (launch("--data-parallel-multi-port-external-lb"), "act", "several ports"),
        (launch(VLLM_USE_RUST_FRONTEND="1"), "act", "Rust"),
        (launch(version="0.36.0", VLLM_USE_RUST_FRONTEND="auto"), "act", "set it to 0"),
        (read_command(["bash", "-c", "./start.sh"], {}, None), "act", "cannot be seen"),
    ],
)
def test_launches_that_cannot_be_shielded(given, mode, reason):
    assert reason in placement.why_not(given, endpoint(given), mode)


def test_tls_moves_to_the_shield_and_the_key_stays_with_vllm_too(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("ssl-certfile: /c.pem\nssl-cert-reqs: 2\nenable-ssl-refresh: true\n")
    given = launch("--config", str(config), "--ssl-keyfile", "/k.pem", "--ssl-ca-certs", "/ca.pem", "--api-key", "k")
    assert placement.why_not(given, endpoint(given), "act") is None
    assert placement.tls_of(given) == TlsConfig("/c.pem", "/k.pem", "/ca.pem", 2, None, True)
    private = endpoint(as_run(given, "/run/x/vllm.sock"))
    assert (private.uds, private.tls, private.unprobeable, private.api_keys) == (
        "/run/x/vllm.sock",
        False,
        None,
        ("k",),
    )


@pytest.mark.parametrize("version", ["0.9.0", "unknown"])
def test_a_vllm_that_may_lack_uds_goes_to_a_loopback_port(version):
    given = launch("--port", "8123", version=version)
    assert not placement.takes_socket_file(given)
    private = endpoint(as_run(given, 40001))
    assert (private.host, private.port) == ("127.0.0.1", 40001)


@pytest.mark.parametrize(
    ("version", "guarded"),
    [
        ("0.21.0", ("/v1",)),
        ("0.22.0", ("/v1", "/v2", "/inference")),
        ("0.35.0", ("/v1", "/v2", "/inference", "/cohere")),
    ],
)
def test_the_guarded_routes_follow_the_version(version, guarded):
    given = launch(version=version, VLLM_API_KEY="k")
    config = placement.config_for(given, endpoint(given), (), 2**40)
    assert (config.guarded, config.api_keys) == (guarded, ("k",))


@pytest.mark.parametrize(
    ("given", "cors"),
    [
        (launch(version="0.31.0"), CorsConfig(("*",))),
        (launch(version="0.32.0"), CorsConfig()),
        (launch("--allowed-origins", "[]", version="0.9.0"), CorsConfig()),
        (launch("--allowed-origins", '["https://a"]', "--allow-credentials"), CorsConfig(("https://a",), True)),
    ],
)
def test_the_cors_settings_are_vllms(given, cors):
    assert placement.config_for(given, endpoint(given), (), 2**40).cors == cors


@pytest.mark.parametrize(("gib", "connections", "kept_mib"), [(1, 1024, 64), (4, 2048, 256), (512, 8192, 256)])
def test_little_memory_lowers_the_limits(gib, connections, kept_mib):
    limits = placement.config_for(launch(), endpoint(launch()), (), gib * 2**30).limits
    assert (limits.connections, limits.kept_bytes) == (connections, kept_mib * 2**20)


@pytest.mark.parametrize(
    ("given", "file", "traits"),
    [
        (launch(), {"repetition_penalty": 1.05}, ServerTraits()),
        (launch(version="0.10.1"), {}, ServerTraits(token_ids=False, null_is_unlimited=True)),
        (launch(version="0.23.0"), {}, ServerTraits(null_is_unlimited=True)),
        (launch(version="0.24.0"), {}, ServerTraits()),
        (launch("--middleware", "a.b"), {}, ServerTraits(token_ids=False)),
        (launch("--reasoning-parser", "qwen3"), {}, ServerTraits(reasoning_parser=True)),
        (launch(), {"presence_penalty": 1.5, "max_new_tokens": 9}, ServerTraits(penalties=True, default_max_tokens=9)),
        (
            launch(version="0.15.1"),
            {"max_new_tokens": 9},
            ServerTraits(null_is_unlimited=True, default_max_tokens=9, max_tokens_cap=9),
        ),
        (
            launch("--generation-config", "/g"),
            {"max_new_tokens": 9},
            ServerTraits(default_max_tokens=9, max_tokens_cap=9),
        ),
        (
            launch("--override-generation-config", '{"max_new_tokens": 5, "presence_penalty": 0}'),
            {"presence_penalty": 1.5},
            ServerTraits(default_max_tokens=5, max_tokens_cap=5),
        ),
    ],
)
def test_what_bears_on_a_continuation(given, file, traits):
    assert placement.traits_of(given, file) == traits
