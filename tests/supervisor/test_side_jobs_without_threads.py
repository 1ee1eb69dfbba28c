"""No thread can be started for a while, as at the process limit."""

import asyncio
import contextlib
import threading

from tests.deploy.listeners import Receiver
from tests.nvml.launches import launch_with
from tests.report.values import until
from tests.store.support import HISTORY
from tests.support import wait_for
from vguard.aio import in_thread
from vguard.core.status import Notice
from vguard.host.gpu.monitor import GpuMonitor
from vguard.launch.secrets import Scrubber
from vguard.report.webhook import Webhook
from vguard.store import control
from vguard.store.instance import InstanceStore
from vguard.supervisor.journal import Journal


@contextlib.contextmanager
def no_threads():
    before = threading.stack_size(2**60)  # no address space holds it
    try:
        yield
    finally:
        threading.stack_size(before)


def test_a_webhook_that_starts_at_the_limit_delivers_later(said):
    async def scenario(receiver):
        webhook = Webhook(receiver.url, "llama")
        with no_threads():
            await webhook.start()
            webhook.notify(Notice("incident", "crashed"))
        await until(lambda: receiver.posts, "the delivery")

    with Receiver() as receiver:
        asyncio.run(scenario(receiver))
    (line,) = said
    assert line.startswith("the webhook is waiting for a thread: the process limit")


def test_a_gpu_monitor_that_starts_at_the_limit_samples_later(nvml, said):
    nvml.add()
    monitor = GpuMonitor(launch_with(env=nvml.env))

    async def scenario():
        with no_threads():
            monitor.start()
        await until(lambda: monitor.gpus, "a sample")

    try:
        asyncio.run(scenario())
    finally:
        monitor.stop()
    (line,) = said
    assert line.startswith("the NVML reader is waiting for a thread")


def test_the_writer_and_the_control_socket_outlast_a_limit_of_any_length(tmp_path, said, monkeypatch):
    monkeypatch.setitem(in_thread.__kwdefaults__, "thread_timeout", 0)
    store = InstanceStore.open(tmp_path, "llama", {})

    async def echo(order, progress):
        return control.OrderResult(order.verb)

    async def scenario():
        journal = Journal("llama", store, [], Scrubber(None))
        with no_threads():
            jobs = [asyncio.create_task(job) for job in (journal.write_store(), control.serve_control(store, echo))]
            journal.save(HISTORY)
            await until(lambda: len(said) == len(jobs), "each to report the limit")
        await until(store.load_history, "the history to be written")
        return await in_thread(lambda: wait_for(restart, "an answer"))

    def restart():
        with contextlib.suppress(control.NobodyListens):
            return control.order(store.folder, control.Order("restart")).text

    with contextlib.closing(store):
        assert asyncio.run(scenario()) == "restart"
        assert store.load_history() == HISTORY
    assert all("process limit" in line for line in said)
