"""Each report fits a terminal of 80 columns, and loses no word to that."""

import shlex
from dataclasses import replace
from pathlib import Path

import click
import pytest

from tests.store.support import CUT, GPU, INCIDENT, STATUS
from vguard.cli.views.incidents import incident_markdown, incident_table
from vguard.cli.views.node import node_text
from vguard.cli.views.status import status_text
from vguard.core.documents import status_document
from vguard.core.failure import Cause, Evidence
from vguard.core.status import Load
from vguard.store import codec, discovery

NOW = 1767280000
PROSE = "Lower --gpu-memory-utilization together with --max-num-seqs and --max-num-batched-tokens, or else wait. " * 2
LONG = replace(
    INCIDENT,
    cause=max(Cause, key=lambda cause: len(cause.value)),
    **dict.fromkeys(("summary", "advice"), PROSE),
    details=(PROSE,),
    evidence=(Evidence(12345, PROSE),),
    changes=(CUT, replace(CUT, name="VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", reason=PROSE)),
    command="A='x  y' vguard serve some/model " + "--chat-template 'it'\"'\"'s  a b' " * 9,
)
GPUS = tuple(replace(GPU, index=index, name="NVIDIA H100 80GB HBM3") for index in (0, 1, 2, 3, 6))
BUSY = replace(STATUS, reason=PROSE, incidents=(LONG, LONG), degraded=LONG.changes, gpus=GPUS, hangs_unseen=PROSE)


def instance(status, running=True):
    document = status_document(status)
    summary = codec.build(discovery.StatusSummary, document)
    return discovery.Instance(Path("/var/lib/vguard", status.name), running, document, summary)


@pytest.mark.parametrize(
    "view",
    [
        lambda width: status_text(instance(BUSY), NOW, width, [("green", [0, 1])]),
        lambda width: node_text([instance(replace(BUSY, name="n" * 30, state="restarting"))], {}, NOW, width),
        lambda width: incident_table([LONG, replace(LONG, changes=())], Path(), width),
        lambda width: incident_markdown(LONG, width),
    ],
    ids=["status", "node", "incidents", "incident"],
)
def test_a_report_fits_and_keeps_its_words(view):
    whole, wrapped = click.unstyle(view(None)), click.unstyle(view(80))
    assert max(map(len, wrapped.split("\n"))) <= 80 < max(map(len, whole.split("\n")))
    assert set(whole.split()) - set(wrapped.split()) <= {"ACTION", "LAST", "INCIDENT"}
    assert "the next start" not in whole


def test_a_wrapped_command_is_the_same_command():
    wrapped = incident_markdown(LONG, 80).rpartition("\n\n")[2]
    assert shlex.split(wrapped.replace("\\\n", "")) == shlex.split(LONG.command)


def test_wrapping_makes_no_markup_of_text():
    advice = incident_markdown(replace(INCIDENT, advice="word - word + word 1. word > word === " * 30), 40)
    lines = advice.partition("## Advice\n\n")[2].partition("\n\n")[0].split("\n")
    assert {line.split()[0] for line in lines} == {"word"}


def test_the_table_of_a_node():
    cached = "/cache/hub/models--meta-llama--Llama-3.1-70B-Instruct/snapshots/" + "0a" * 20
    blue = instance(replace(STATUS, name="blue", model=cached, claimed_gpus=GPUS, load=Load(12, 3, 0.97)))
    red = instance(
        replace(STATUS, name="red", state="failed", reason="it kept dying", model="a/b", incidents=()), False
    )
    assert click.unstyle(node_text([blue, red], {blue.folder: [("green", [2, 3])]}, NOW, 80)).split("\n")[:6] == [
        "NAME  STATE     MODEL                   GPUS   LOAD      LAST INCIDENT",
        "blue  degraded  Llama-3.1-70B-Instruct  0-3,6  12+3 97%  gpu_oom 3 h ago",
        "red   failed    a/b                     -      -         -",
        "",
        "blue: green also claims GPU 2-3",
        "red: it kept dying",
    ]
