import shutil

import flatness
from benchmarks import faults
from benchmarks.cluster import postgres_programs
from tests.material import TEST_DATA
from tests.service.conftest import require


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
