"""The Dockerfile and configs/, checked by the tools of the places that they are for."""

import configparser
import json
import os
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.image import instructions
from tests.deploy.tools import succeed, tool
from tests.report.values import EVENTFUL, STARTING
from tests.support import ROOT
from tests.support.guard import VGUARD
from vguard.cli.options import settings_from
from vguard.core.status import WarningKind
from vguard.report.metrics import render_metrics

CONFIGS = ROOT / "configs"
UNIT = CONFIGS / "systemd/vguard@.service"
MANIFEST = CONFIGS / "kubernetes/vguard.yaml"
ONE_REPLICA = CONFIGS / "kubernetes/one-replica.yaml"
COMPOSE = CONFIGS / "docker/compose.yaml"
ALERTS = CONFIGS / "monitoring/alerts.yaml"
DASHBOARD = CONFIGS / "monitoring/dashboard.json"


def test_systemd_has_nothing_to_say_about_the_unit(tmp_path):
    unit = tmp_path / "vguard@llama.service"
    unit.write_text(UNIT.read_text().replace("/opt/vllm/bin/vguard", VGUARD))
    # It ends with status 0 after most complaints.
    assert succeed(tool("systemd-analyze"), "verify", "--man=no", "--recursive-errors=no", unit) == ""


def test_the_unit_leaves_recovery_to_vguard_and_retries_all_but_the_hopeless():
    unit = configparser.ConfigParser(interpolation=None)
    unit.optionxform = str
    unit.read(UNIT)
    wanted = {"Type": "notify", "Restart": "on-failure", "RestartSec": "60", "RestartPreventExitStatus": "78"}
    wanted |= {"KillMode": "mixed", "OOMPolicy": "continue", "StateDirectory": "vguard"}
    assert {key: unit["Service"][key] for key in wanted} == wanted
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"
    assert int(unit["Service"]["TimeoutStopSec"]) > settings_from({}, {}).stop_timeout


def test_hadolint_accepts_the_dockerfile():
    assert succeed(tool("hadolint"), ROOT / "Dockerfile") == ""


def test_the_build_context_holds_what_the_dockerfile_copies():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert kept == {source for line in instructions("COPY") for source in line.split()[:-1]}


def test_compose_accepts_its_file():
    command = [tool("docker-compose"), "-f", COMPOSE, "config", "--format", "json"]
    service = json.loads(succeed(*command, env={"PATH": os.environ["PATH"]}, stderr=None))["services"]["vllm"]
    settings = settings_from({}, {name: value for name, value in service["environment"].items() if value})
    assert service["build"]["context"] == str(ROOT)
    assert [f"{name}={value}" for name, value in service["build"]["args"].items()] == instructions("ARG")
    assert settings.admin[1] in [port["target"] for port in service["ports"]]
    assert str(settings.state_dir) in [volume["target"] for volume in service["volumes"]]
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.stop_timeout


def test_shellcheck_accepts_every_script():
    files = [path for folder in (".ci", "configs", "scripts", "tests") for path in (ROOT / folder).rglob("*")]
    scripts = [path for path in files if path.is_file() and re.match(rb"#!.*\b(ba)?sh\b", path.read_bytes())]
    assert CONFIGS / "docker/entrypoint.sh" in scripts
    succeed(tool("shellcheck"), "--external-sources", *scripts, cwd=ROOT)


def test_the_manifests_fit_kubernetes_schemas():
    output = succeed(tool("kubernetes-validate"), "--strict", MANIFEST)
    # A kind that it has no schema for is only a warning.
    assert [line.split()[0] for line in output.splitlines()] == ["INFO", "INFO"], output


def test_the_pod_is_wired_to_vguard():
    pod = next(yaml.safe_load_all(MANIFEST.read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = settings_from({}, {entry["name"]: entry["value"] for entry in container["env"]})
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert [probe["path"] for probe in probes] == ["/livez", "/livez", "/readyz"]
    assert {("0.0.0.0", ports[probe["port"]]) for probe in probes} == {settings.admin}

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert str(settings.state_dir) in mounted
    assert pod["terminationGracePeriodSeconds"] > settings.stop_timeout


def test_the_manifest_for_one_replica_differs_only_by_the_shield_and_its_probe():
    documents = list(yaml.safe_load_all(ONE_REPLICA.read_text()))
    (container,) = documents[0]["spec"]["template"]["spec"]["containers"]
    added, probe = container["env"].pop(0), container["readinessProbe"]["httpGet"]
    assert (settings_from({}, {added["name"]: added["value"]}).shield, probe["path"]) == (True, "/acceptz")
    probe["path"] = "/readyz"
    assert documents == list(yaml.safe_load_all(MANIFEST.read_text()))


@pytest.mark.parametrize("status", [STARTING, EVENTFUL], ids=["starting", "eventful"])
def test_promtool_accepts_the_metrics(status):
    assert succeed(tool("promtool"), "check", "metrics", input=render_metrics(status).decode()) == ""


def test_the_alerts_fire_when_they_should_and_only_then():
    cases = ROOT / "tests/deploy/alerts_test.yaml"
    succeed(tool("promtool"), "check", "rules", ALERTS)
    succeed(tool("promtool"), "test", "rules", cases)
    assert [name for name in alerts() if name not in cases.read_text()] == []


def test_every_kind_of_warning_has_an_alert():
    assert set(re.findall(r'kind="(\w+)"', ALERTS.read_text())) == {kind.value for kind in WarningKind}


def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"panel_{n}", "expr": filled_in(query)} for n, query in enumerate(queries())]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(rules)} rules found" in succeed(tool("promtool"), "check", "rules", tmp_path / "rules.yaml")


def test_the_dashboard_draws_each_restart_once_also_just_after_vguard_started(tmp_path):
    """The first vguard started before the first point, but was scraped only after it."""
    (query,) = [query for query in queries() if query.startswith("sum by (cause)")]
    series = {
        'vguard_restarts_total{instance="a",cause="hang"}': "_ 1x10 2x9 0 1x10",
        'vguard_start_time_seconds{instance="a"}': "_ 0x20 1320x11",
    }
    bar = [{"labels": '{cause="hang"}', "value": 1}]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": filled_in(query), "eval_time": f"{at}m", "exp_samples": bar if at in (5, 15, 25) else []}
            for at in range(5, 31, 5)
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    succeed(tool("promtool"), "test", "rules", tmp_path / "test.yaml")


@pytest.mark.parametrize("path", [DASHBOARD, ALERTS], ids=lambda path: path.name)
def test_every_metric_and_label_that_is_named_exists(path):
    named = re.findall(r"(vguard_\w+)(?:{(.*?)})?", path.read_text().replace('\\"', '"'))
    assert len(named) > 5
    for name, selector in named:
        labels = set(re.findall(r'(\w+)!?="([^"]*)"', selector))
        assert any(sample.name == name and labels <= set(sample.labels.items()) for sample in samples()), name


def test_the_manual_lists_every_metric_and_alert():
    page = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^\| `(vguard_\w+)", page, re.MULTILINE)) == {sample.name for sample in samples()}
    assert re.findall(r"^\| `(Vguard\w+)", page, re.MULTILINE) == alerts()


def filled_in(query):
    """As Grafana sends it, for one point every five minutes."""
    return re.sub(r"\$__\w+", "5m", query.replace("$__interval_ms", "300000")).replace("$instance", ".*")


def samples():
    families = text_string_to_metric_families(render_metrics(EVENTFUL).decode())
    return [sample for family in families for sample in family.samples]


def alerts():
    return [rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]]


def queries():
    return [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
