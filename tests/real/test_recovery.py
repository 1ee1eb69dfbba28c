"""Remedies on real vLLM: it must start, and answer, with what vguard chose."""

import json
import os

import pytest

from tests.recovery.support import Story
from tests.support import free_port
from tests.support.real import RELEASES, START_TIMEOUT
from vguard.checkpoint.files import read_model
from vguard.core.failure import Hint
from vguard.core.version import parse_version
from vguard.launch.install import inspect_install
from vguard.launch.read import read_serve
from vguard.recovery import names
from vguard.store.instance import InstanceStore

pytestmark = pytest.mark.real

SPECULATION = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}')


def test_vllm_takes_a_long_prompt_with_its_ladders_at_their_ends(real, real_guard, said):
    port, program = free_port(), str(real.executable)
    words = [str(real.smol), "--host", "127.0.0.1", "--port", str(port), *real.ARGS, *SPECULATION]
    story = Story()
    story.base = read_serve(program, words, os.environ, parse_version(inspect_install([program], {}).version_text))
    story.resume()
    for cause in ("gpu_oom", "host_oom", "cuda_fault", "nccl_error", "compile_error"):
        for _ in range(9):
            story.crash(cause, Hint.MULTICAST, Hint.MULTIMODAL_CACHE)
    assert {names.KV_BYTES, names.BATCH, names.ASYNC, names.MM_CACHE, SPECULATION[0]} < set(story.degraded)
    store = InstanceStore.open(real_guard.state_dir, "one", {})
    store.save_history(story.history)
    store.close()
    assert said == []

    running = real_guard.start("--name", "one", "serve", *words, env=real.QUICK, port=port)
    running.wait_until_serving(timeout=START_TIMEOUT)
    answer = running.client.post("/v1/completions", json={"prompt": [100] * 600, "max_tokens": 2}, timeout=300)
    assert answer.json()["usage"]["prompt_tokens"] > story.degraded[names.BATCH]
    status = running.status()
    assert ({name: change["to"] for name, change in status["degraded"].items()}, status["restarts"]) == (
        story.degraded,
        0,
    )


BERT = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 1024,
}


def embedding_model(real, folder, kind):
    """Nothing but its files makes it one: a decoder that pools by the mean, or an encoder without weights."""
    (folder / "1_Pooling").mkdir(parents=True)
    for file in real.smol.iterdir():
        if kind == "mean" or file.name != "config.json":
            (folder / file.name).symlink_to(file)
    if kind == "encoder":
        (folder / "config.json").write_text(json.dumps(BERT))
    pooling = {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}
    (folder / "modules.json").write_text(json.dumps([pooling]))
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    return folder


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("real", "kind"),
    [
        (RELEASES[-1], "mean"),
        (RELEASES[-1], "encoder"),
        (RELEASES[-1], "two ranks"),
        ("0.10.2", "mean"),
        ("0.10.2", "two ranks"),
    ],
    indirect=["real"],
)
def test_each_kind_of_model_starts_with_every_ladder_at_its_end(real, real_guard, tmp_path, said, kind):
    port, program = free_port(), str(real.executable)
    version = parse_version(inspect_install([program], {}).version_text)
    model = real.gpt2 if kind == "two ranks" else embedding_model(real, tmp_path / "model", kind)
    words = [str(model), "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--max-model-len", "1000"]
    words += {"mean": [], "encoder": ["--load-format", "dummy"], "two ranks": ["-tp", "2"]}[kind]
    words += [names.KV_BYTES, "256M"]
    base = read_serve(program, words, os.environ, version)
    story = Story(model=read_model(base).model)
    story.base = base
    story.resume()
    for cause in ("nccl_error", "silent_death", "gpu_oom", "host_oom", "worker_timeout", "cuda_fault", "compile_error"):
        for _ in range(9):
            story.crash(cause, Hint.MULTICAST)
    assert story.degraded[names.BATCH] == (512 if kind == "two ranks" else 1000)
    store = InstanceStore.open(real_guard.state_dir, "one", {})
    store.save_history(story.history)
    store.close()
    assert said == []

    running = real_guard.start("--name", "one", "serve", *words, env=real.QUICK, port=port)
    running.wait_until_serving(timeout=START_TIMEOUT)
    # The stand-ins for the GPU's kernels lack an encoder's attention, and pooling on old releases: those only start.
    if kind == "mean" and real.version == RELEASES[-1]:
        answer = running.client.post("/v1/embeddings", json={"input": [100] * 600}, timeout=300)
        assert len(answer.json()["data"][0]["embedding"]) == 576
    elif kind == "two ranks":
        assert running.complete().json()["choices"][0]["text"]
    status = running.status()
    assert ({name: change["to"] for name, change in status["degraded"].items()}, status["restarts"]) == (
        story.degraded,
        0,
    )
