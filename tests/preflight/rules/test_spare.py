from dataclasses import replace

import pytest

from tests.preflight import GIB, LLAMA_8B, facts_for, found, gpus, launch
from vguard.core.facts import SpareFacts
from vguard.core.failure import Cause, Obstacle
from vguard.preflight.rules.host import host_needs

CARDS = gpus(4)["gpus"]


def on_four_gpus(ids, args="-tp 2", spare=None, obstacle=None, **facts):
    cards = spare or tuple(CARDS[int(each)] for each in ids if int(each) < len(CARDS))
    host = {"gpus": CARDS, "used_gpus": CARDS[:2], "platform": "cuda", "spare": SpareFacts(tuple(ids), cards, obstacle)}
    return found("spare-gpus", args, **host, **facts)


def test_it_is_silent_without_the_option_and_on_idle_gpus_of_its_own():
    assert found("spare-gpus", **gpus(4)) == []
    assert on_four_gpus("23", config=LLAMA_8B, weights_gib=16) == []


@pytest.mark.parametrize(
    ("ids", "text"),
    [
        ("12", "GPU 1, on which vLLM is to serve"),
        ("27", "GPU 7, which this host does not have"),
        ("2", "1 GPU, but the launch needs 2"),
    ],
)
def test_wrong_ids_are_an_error(ids, text):
    (finding,) = on_four_gpus(ids)
    assert (finding.severity, text in finding.message) == ("error", True)


@pytest.mark.parametrize(
    ("platform", "visible", "args", "ids", "is_refused"),
    [
        ("cuda", None, "-tp 2", "12", True),
        ("cuda", None, "-tp 2", "23", False),
        ("cuda", "4, 5,6", "-tp 2", "57", True),
        ("cuda", "4,5,6", "-tp 2", "06", False),
        ("cuda", None, "--device-ids 3", "0", False),
        ("cpu", None, "-tp 2", "0", False),
    ],
)
def test_without_nvml_the_ids_are_judged_as_text(platform, visible, args, ids, is_refused):
    env = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    findings = found("spare-gpus", args, env=env, platform=platform, spare=SpareFacts(tuple(ids)))
    assert [finding.severity for finding in findings] == ["error"] * is_refused


@pytest.mark.parametrize("args", ["--distributed-executor-backend ray", "-tp 2 --nnodes 2", "--master-port 29000"])
def test_a_launch_that_can_have_no_spare_gets_a_warning_whatever_the_ids(args):
    (finding,) = on_four_gpus("0", args)
    assert (finding.severity, "There will be no spare" in finding.message) == ("warning", True)


def test_a_busy_gpu_is_only_a_warning():
    (finding,) = on_four_gpus("23", obstacle=Obstacle(Cause.GPU_BUSY, "GPU 2 to be free", 120, "Look at it."))
    assert (finding.severity, "GPU 2 to be free" in finding.message) == ("warning", True)


def test_the_model_must_fit_the_spares_gpus_too():
    small = tuple(replace(card, total=8 * GIB, free=8 * GIB) for card in CARDS[2:])
    finding = on_four_gpus("23", spare=small, config=LLAMA_8B, weights_gib=60)[0]
    assert (finding.severity, finding.message.startswith("On --spare-gpus: ")) == ("error", True)


@pytest.mark.parametrize(("times", "warns"), [(0.9, False), (1.5, True), (2, False)])
def test_memory_for_one_but_not_for_two_is_a_warning(times, warns):
    subject = launch("-tp 2")
    need = sum(host_needs(subject, facts_for(subject, gpus=CARDS, platform="cuda")).values())
    findings = on_four_gpus("23", memory_limit=int(times * need))
    assert [finding.severity for finding in findings] == ["warning"] * warns
