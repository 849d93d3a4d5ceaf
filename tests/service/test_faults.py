import shutil
import time

import pytest

import flatness
from benchmarks import faults
from benchmarks.cluster import Cluster, eventually, postgres_programs
from tests.material import TEST_DATA
from tests.service.conftest import require, stocked, submit


@pytest.mark.slow
def test_every_job_succeeds_once_with_the_same_figures_while_each_part_is_killed_or_frozen(network):
    require("redis-server", shutil.which("redis-server"))
    require("PostgreSQL", postgres_programs())
    report = faults.run(jobs=12, workers=2, kills_of_each=1, examples=16, freeze=0.5)
    assert report.kills == dict.fromkeys(faults.FAULTS, 1)
    assert {job.status for job in report.jobs} == {"succeeded"}
    assert max(report.successes_logged.values()) == 1
    for seed, job in enumerate(report.jobs):
        if job.attempt > 1 or seed == 0:
            calm = flatness.measure(network, TEST_DATA, examples=16, epsilon=faults.EPSILON, seed=seed)
            assert (job.result.average_flatness, job.result.worst_flatness) == (
                calm.average_flatness,
                calm.worst_flatness,
            )


@pytest.mark.slow
def test_a_worker_whose_job_ends_while_redis_is_down_takes_the_next_one(late):
    require("redis-server", shutil.which("redis-server"))
    with Cluster(redis=True, lease_seconds=2).serve(workers=0) as cluster:
        client, redis = stocked(cluster).client, cluster.parts["redis"]
        cluster.add_worker(threads=1)
        # The first jobs are claimed at the start, not on a wake-up.
        client.jobs.wait(submit(client, late, examples=2).id)
        time.sleep(0.5)
        under_way = submit(client, late, examples=32)
        eventually(lambda: client.jobs.get(under_way.id).status == "running")
        redis.kill()
        assert client.jobs.wait(under_way.id).status == "succeeded"
        time.sleep(0.5)
        redis.start()
        job = submit(client, late, examples=3)
        eventually(lambda: client.jobs.get(job.id).status == "succeeded", 20)
