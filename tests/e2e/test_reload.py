"""`vguard reload`, `restart` and `stop`, end to end on the stand-in."""

import os
import re
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trustme

from tests.standin.endings import ENGINE_BUG, GPU_OOM
from tests.support import free_port, wait_for
from tests.support.next_start import Clients, serving_start, status_of

SHIELD, SPARE = ["--shield"], ["--spare-gpus", "1"]


def serve(guard, *words, **more):
    running = guard.serve(*words, **more)
    running.wait_until_serving()
    return running


def reload(running, *words, model="some/model"):
    return running.guard.run("reload", model, "--host", "127.0.0.1", "--port", running.port, *words)


def long_stream(running, pool, standin, tokens=60):
    asked = pool.submit(running.complete, max_tokens=tokens, stream=True)
    wait_for(lambda: any(each["body"].get("stream") for each in standin.requests), "the request to arrive")
    return asked


@pytest.mark.parametrize("options", [SHIELD, SPARE], ids=["parked", "spare"])
@pytest.mark.lengthy
def test_no_request_fails_through_a_reload_a_refusal_a_rollback_and_a_restart(guard, standin, options):
    standin.script({"when": "arg('--seed') == '13'", "fail": GPU_OOM})
    running = serve(guard, options=options)
    with Clients(running.url) as clients:
        done = reload(running, "--seed", "7")
        assert (done.returncode, "new start ready" in done.stderr) == (0, True), done.stderr
        assert "last until vguard ends" in " ".join(done.stderr.split())
        clients.wait_for_more()
        good = serving_start(running, standin)
        assert "7" in good["argv"]

        refused = reload(running, "--max-num-seqs", "many")
        assert (refused.returncode, "bad-argument" in refused.stderr) == (78, True)
        assert serving_start(running, standin) == good

        failed = reload(running, "--seed", "13")
        assert (failed.returncode, "gpu_oom" in failed.stderr) == (75, True)
        assert "CUDA out of memory" in running.stdout + running.stderr
        clients.wait_for_more()
        before = serving_start(running, standin)
        assert "7" in before["argv"]

        assert guard.run("restart", "--wait").returncode == 0
        wait_for(lambda: serving_start(running, standin) != before, "another start in the status")
        clients.wait_for_more()
    assert (status_of(running)["shield"]["streams_lost"], status_of(running)["degraded"]) == (0, {})
    assert status_of(running)["shield"]["held"] == 0 or options is SHIELD


@pytest.mark.parametrize("options", [[], ["--standby"]])
def test_without_the_shield_vllm_is_told_to_drain(guard, standin, options):
    running = serve(guard, options=[*options, "--drain-timeout", "7"])
    assert running.said("--shutdown-timeout: unset -> 7")
    assert reload(running, "--seed", "7").returncode == 0
    assert running.complete().status_code == 200
    assert all("--shutdown-timeout=7" in start["argv"] for start in standin.starts)


def test_the_address_cannot_change(guard, standin):
    running = serve(guard)
    refused = guard.run("reload", "some/model", "--port", running.port + 1)
    assert (refused.returncode, "cannot change the address" in refused.stderr, len(standin.starts)) == (78, True, 1)


@pytest.mark.lengthy
def test_a_bad_edit_of_the_config_blocks_neither_a_restart_after_a_crash_nor_a_rollback(guard, standin, tmp_path):
    config, good = tmp_path / "vllm.yaml", "max-num-seqs: 8\napi-key: sesame-123456\n"
    config.write_text(good)
    standin.script({}, {}, {"fail": ENGINE_BUG}, {})
    running = serve(guard, "--config", config, options=["--degrade", "off"])

    def config_of(start):
        return Path(start["argv"][start["argv"].index("--config") + 1])

    config.write_text("max-num-seqs: [")
    assert guard.run("restart").returncode == 78
    os.kill(standin.starts[0]["children"][0], signal.SIGKILL)
    running.wait_until_serving(2)
    kept = config_of(standin.starts[1])
    assert (kept.suffix, kept.read_text(), kept.is_symlink()) == (".yaml", good, True)

    config.write_text("max-num-seqs: 9\n")
    assert guard.run("reload").returncode == 75
    assert [config_of(start) for start in standin.starts[2:]] == [config, kept]
    assert guard.run("reload").returncode == 0
    assert config_of(standin.starts[-1]) == config
    assert running.stop() == 0
    assert not kept.parent.exists()


@pytest.mark.lengthy
def test_a_reload_takes_up_a_new_key_and_a_new_vllm_and_writes_no_secret(guard, standin):
    secret = "sk-new-1234567890"
    standin.script({}, {"fail": {"stderr": [f"ValueError: bad key {secret}"], "ends": "exit 1"}}, {})
    running = serve(guard, "--api-key", "old-key-12345", options=SHIELD)
    standin.install("0.36.0")
    answers = [reload(running, "--api-key", secret) for _ in range(2)]
    assert [answer.returncode for answer in answers] == [75, 0]
    for key, status in ((secret, 200), ("old-key-12345", 401)):
        assert running.client.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == status
    assert running.status()["vllm_version"] == "0.36.0"
    assert running.stop() == 0
    written = [path.read_text() for path in guard.state_dir.rglob("*.json")]
    assert not any(secret in text for text in (*written, *running.lines, *(each.stderr for each in answers)))


@pytest.mark.lengthy
def test_the_status_shows_what_runs_until_a_reset_is_reloaded(guard, standin):
    running = serve(guard, options=SHIELD)
    standin.crash(GPU_OOM)
    running.wait_until_serving(2)
    assert guard.run("reset").returncode == 0
    assert running.status()["degraded"]
    with Clients(running.url) as clients:
        assert guard.run("reload").returncode == 0
        clients.wait_for_more()
    assert running.status()["degraded"] == {}


def test_a_stop_finishes_what_is_in_flight_turns_the_rest_away_and_waits(guard, standin):
    running = serve(guard, options=SHIELD)
    with ThreadPoolExecutor() as pool:
        asked = long_stream(running, pool, standin)
        engine = standin.starts[0]["children"][0]
        os.kill(engine, signal.SIGSTOP)
        running.process.terminate()
        running.wait_for_line("stopping")
        wait_for(lambda: running.client.get("/health").status_code == 503, "the shield to refuse")
        assert running.complete().status_code == 503
        os.kill(engine, signal.SIGCONT)
        assert guard.run("stop").returncode == 0
        assert asked.result().text.count(" word") == 60
    assert (running.wait(), standin.living()) == (0, [])


def test_the_stop_command_returns_once_vguard_has_ended(guard, standin):
    running = serve(guard)
    assert guard.run("stop", str(running.port)).returncode == 0
    assert standin.living() == []
    assert (status_of(running)["state"], running.wait(), guard.run("stop").returncode) == ("stopped", 0, 0)


@pytest.mark.lengthy
@pytest.mark.parametrize(("model", "goes_on"), [("some/model", True), ("another/model", False)])
def test_a_stream_that_outlasts_the_drain_goes_on_only_with_the_same_model(guard, standin, model, goes_on):
    admin = f"127.0.0.1:{free_port()}"
    standin.script({}, {"hold": True})
    running = serve(guard, options=[*SHIELD, "--no-hooks", "--drain-timeout", "0.2", "--admin", admin])
    asked = {"prompt": "Once", "max_tokens": 400, "temperature": 0, "stream": True}
    with ThreadPoolExecutor() as pool, running.client.stream("POST", "/v1/completions", json=asked) as answer:
        pieces = answer.iter_text()
        text = next(pieces)
        os.kill(standin.starts[0]["children"][0], signal.SIGSTOP)
        reloading = pool.submit(reload, running, "--seed", "7", model=model)
        standin.wait_for_start(2)
        probes = [httpx.get(f"http://{admin}/{route}", trust_env=False).status_code for route in ("readyz", "acceptz")]
        standin.release()
        text += "".join(pieces)
    assert (reloading.result().returncode, probes) == (0, [503, 200])
    assert (text.count(" word") == 400, "serves another model" in text) == (goes_on, not goes_on), text[-400:]


def test_a_name_may_follow_and_a_refusal_can_be_overridden(guard, standin):
    running = serve(guard, "--seed", "7", options=["--name", "chat"])
    standin.crash(GPU_OOM)
    running.wait_until_serving(2)
    named = guard.run("--shield", "reload", "chat")
    assert (named.returncode, "changes nothing: --shield" in named.stderr) == (0, True)
    assert standin.starts[2]["argv"] == standin.starts[1]["argv"]

    words = ["reload", "--name", "chat", "some/model", "--host", "127.0.0.1", "--port", running.port]
    words += ["--chat-template", "/nonexistent/template.jinja"]
    refused = guard.run(*words)
    assert refused.returncode == 78
    forced = guard.run(*re.search(r"vguard (--skip-check \S+) reload", refused.stderr)[1].split(), *words)
    assert (forced.returncode, "without the remedies of the old" in forced.stderr) == (0, True), forced.stderr


@pytest.mark.lengthy
def test_the_shield_takes_up_a_new_certificate_on_its_socket_and_refuses_a_broken_one(guard, standin, tmp_path):
    authorities, socket = [trustme.CA(), trustme.CA()], tmp_path / "s"
    for at, authority in enumerate(authorities):
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{at}.pem")
    (tmp_path / "broken.pem").write_text("half a certificate")
    words = ["some/model", "--uds", socket, "--ssl-certfile"]
    guard.start("--shield", "serve", *words, tmp_path / "0.pem").wait_until_serving()
    refused = guard.run("reload", *words, tmp_path / "broken.pem")
    assert (refused.returncode, "TLS files" in refused.stderr, len(standin.starts)) == (78, True, 1)
    assert guard.run("reload", *words, tmp_path / "1.pem").returncode == 0
    authorities[1].configure_trust(context := ssl.create_default_context())
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket), verify=context), trust_env=False) as client:
        assert client.get("https://localhost/v1/models").status_code == 200
