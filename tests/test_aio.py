"""A job that was cancelled ends, and in silence."""

import asyncio
import contextlib

import pytest

from vguard.aio import BackgroundJobs


@pytest.mark.parametrize("then", ["goes on", "fails"])
def test_a_job_that_loses_its_cancellation_still_ends(then, said):
    async def run():
        begun = asyncio.get_running_loop().create_future()

        async def job():
            begun.set_result(asyncio.current_task())
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            if then == "fails":
                raise RuntimeError("the client has been closed")
            await asyncio.Event().wait()

        jobs = BackgroundJobs()
        jobs.start("watching", job, again=True)
        task = await begun
        jobs.cancel()
        await asyncio.wait([task], timeout=30)
        return task.done()

    assert asyncio.run(run())
    assert said == []
