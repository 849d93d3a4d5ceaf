"""Real servers, workers, Redis and PostgreSQL. Tests that need a program skip where it is not installed."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks.cluster import Cluster, postgres_programs
from flatness.client.client import Client
from flatness.schema.service import JobRequest
from tests.material import TEST_DATA

_numbers = itertools.count()


def require(program, is_there):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def cluster_of(kind, **settings):
    """`kind` is "embedded", or "networked" for Redis and PostgreSQL."""
    if kind == "networked":
        require("redis-server", shutil.which("redis-server"))
        require("PostgreSQL", postgres_programs())
    return Cluster(redis=kind == "networked", postgres=kind == "networked", **settings)


def stocked(cluster):
    cluster.client.datasets.upload("fashion-mnist", TEST_DATA)
    return cluster


def submit(client, model, **options):
    fields = {"checkpoint": client.checkpoints.upload(model).id, "dataset": "fashion-mnist", "examples": 16}
    return client.jobs.submit(JobRequest.parse(fields | options))


def member(cluster, role="user", project=None):
    """A client with a token of its own, by default in a new project."""
    project = project or (None if role == "worker" else f"project-{next(_numbers)}")
    token = cluster.client.tokens.create("test", role, project).token
    client = Client(cluster.url, token, retry_seconds=0)
    client.project, client.headers = project, {"Authorization": f"Bearer {token}"}
    return client


def run_flatness(*arguments, env=None, cwd=None):
    command = [sys.executable, "-m", "flatness", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd, timeout=120)


@pytest.fixture(scope="session")
def service():
    """`flatness serve`, as it comes."""
    with cluster_of("embedded").serve() as cluster:
        yield stocked(cluster)


@pytest.fixture(scope="module", params=["embedded", "networked"])
def server(request):
    """A server with no worker, for tests that play the worker's part."""
    with cluster_of(request.param, lease_seconds=2, max_upload_bytes=3_000_000, max_queued_jobs=6).serve(
        workers=0
    ) as cluster:
        yield stocked(cluster)
