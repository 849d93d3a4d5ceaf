"""A worker's parts and the client, against stand-ins for a server, a proxy and the hub, and a real Redis."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import quote

import numpy as np
import pytest

import flatness
from benchmarks.cluster import Cluster, eventually, free_port
from flatness import revision
from flatness.client.connection import Connection
from flatness.errors import FlatnessError
from flatness.inputs.datasets import hub, stored
from flatness.inputs.datasets.split import Split
from flatness.schema.leases import Claim, MeasureTask, Outcome, WorkerInfo
from flatness.service.broker import WAKE, celery_for, fault_of
from flatness.service.settings import SlotSettings
from flatness.service.urls import with_quoted_password
from tests.material import labelled_by, refused, small_cnn
from tests.service.conftest import require
from worker import jobs, lease
from worker.cache import ABANDONED_SECONDS, Cache
from worker.messages import CHECKPOINT, DATASET
from worker.slot import Slot

MODEL, EXAMPLES, DATA_HASH = b"a model", b"some examples", "d" * 64
MODEL_HASH = hashlib.sha256(MODEL).hexdigest()


def of_a_proxy(status, **headers):
    return status, b"<html>nginx</html>", {"Content-Type": "text/html", **headers}


def of_the_server(code, status, **headers):
    return status, FlatnessError(code, "No.", status).problem.model_dump_json().encode(), headers


class StandIn(ThreadingHTTPServer):
    """By a path's last part: it gives the answers in `first`, and then the `usual` one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answering)
        self.url, self.first, self.heard = f"http://127.0.0.1:{self.server_port}", defaultdict(list), defaultdict(list)
        self.usual = {"claim": b"null", "checkpoint": MODEL, "examples": EXAMPLES, "files": b"[]"}
        self.headers = {}


class Answering(BaseHTTPRequestHandler):
    def answer(self):
        server, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        server.heard[name].append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        usual = (200, server.usual[name], server.headers) if name in server.usual else (204, b"", {})
        status, body, headers = server.first[name].pop(0) if server.first[name] else usual
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def measurement():
    model = small_cnn()
    return flatness.measure(model, labelled_by(model, 4), epsilon=0.001, measures="robust_loss", allow_chance=True)


def claim_for(measurement, **more):
    task = MeasureTask(settings=measurement.settings)
    return Claim(job="j", attempt=1, lease_seconds=0.1, checkpoint=MODEL_HASH, dataset=DATA_HASH, task=task, **more)


class Bench:
    """A worker's loop. It is its own slot, which notes the files that it is given and returns a ready result."""

    def __init__(self, server, folder, measurement, token="token"):
        self.server, self.measurement, self.given, self.is_done = server, measurement, [], lambda: True
        (files := folder / token).mkdir()
        self.files, self.folder = files, folder / "cache" / "files"
        info, cache = WorkerInfo(name="w", device="cpu", confined=True), Cache(folder / "cache", 2**20, token)
        self.loop = jobs.JobLoop(info, Connection(server.url, token, 0), cache, self)

    def prepare(self):
        pass

    def run(self, claim, on_progress, check_wanted):
        self.given.append(tuple((self.files / name).read_bytes() for name in (CHECKPOINT, DATASET)))
        eventually(lambda: check_wanted() or self.is_done(), 5)
        return Outcome(attempt=claim.attempt, measurement=self.measurement)

    def points_of(self, measurement):
        return self.files / DATASET

    def clear(self):
        for file in self.files.iterdir():
            file.unlink()

    def job(self, **more):
        """The last outcome that the server got."""
        self.server.first["claim"].append((200, claim_for(self.measurement, **more).model_dump_json().encode(), {}))
        while self.server.first["claim"]:
            self.loop.drain()
        return Outcome.model_validate_json(self.server.heard["outcome"][-1])

    def cached(self):
        return sorted(file.read_bytes() for file in self.folder.glob("*/*"))

    def tidy(self):
        """For at least one whole round."""
        asked, thread = len(self.server.heard["files"]), threading.Thread(target=self.loop.keep_tidying)
        thread.start()
        try:
            eventually(lambda: len(self.server.heard["files"]) > asked and not self.server.first["files"], 5)
        finally:
            self.loop.stopping.set()
            thread.join()
            self.loop.stopping.clear()


@pytest.fixture
def bench(stand_in, tmp_path, measurement, monkeypatch):
    monkeypatch.setattr(jobs, "TIDY_SECONDS", 0.01)
    monkeypatch.setattr(lease, "PAUSE_SECONDS", 0.01)
    return Bench(stand_in, tmp_path, measurement)


@pytest.mark.parametrize("source", ["schema/leases.py", "inputs/datasets/stored.py"])
def test_another_form_of_claims_or_of_examples_is_another_engine(monkeypatch, tmp_path, source):
    monkeypatch.setattr(revision, "__file__", str(tmp_path / "revision.py"))
    (file := tmp_path / source).parent.mkdir(parents=True)
    file.write_text("one form")
    before = revision.engine_revision.__wrapped__()
    file.write_text("another")
    assert revision.engine_revision.__wrapped__() != before


def test_a_worker_of_another_engine_says_so_once(bench, caplog):
    bench.server.first["claim"] = [of_the_server("engine_mismatch", 409)] * 3
    assert bench.job().measurement
    assert caplog.text.count("engine_mismatch") == 1


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"X" + data[1:]])
def test_a_damaged_file_in_the_cache_is_fetched_again(bench, damage):
    bench.job()
    for file in bench.folder.glob("*/*"):
        file.write_bytes(damage(file.read_bytes()))
    bench.job()
    bench.job()
    assert bench.given == [(MODEL, EXAMPLES)] * 3
    assert [len(bench.server.heard[name]) for name in ("checkpoint", "examples")] == [2, 2]


def test_a_checkpoint_that_arrives_damaged_twice_must_be_uploaded_again(bench):
    bench.server.first["checkpoint"] = [(200, b"a modem", {})] * 3
    outcome = bench.job()
    assert (outcome.error.code, outcome.error.status, outcome.retry, bench.given) == ("file_missing", 410, False, [])
    assert bench.job().measurement


@pytest.mark.parametrize("status", [200, 403, 429])
def test_a_proxys_answers_lose_no_work(bench, status):
    server = bench.server
    for name in ("claim", "checkpoint", "examples", "lease", "outcome"):
        server.first[name] = [of_a_proxy(status)] * 2
    bench.is_done = lambda: len(server.heard["lease"]) > 3
    assert bench.job().measurement
    assert (bench.given, len(server.heard["outcome"])) == ([(MODEL, EXAMPLES)], 3)


def test_points_are_sent_until_the_server_has_them_or_never_will(bench):
    bench.server.first["points"] = [of_a_proxy(200), of_the_server("database_unavailable", 503)]
    assert bench.job(points_limit=100).measurement
    assert bench.server.heard["points"] == [EXAMPLES] * 3
    bench.server.first["points"] = [of_a_proxy(413)]
    outcome = bench.job(points_limit=100)
    assert (outcome.error.code, outcome.retry, "points" in outcome.error.detail) == ("proxy_limit", False, True)


def test_a_result_that_a_proxy_will_not_take_fails_its_job_once(bench):
    bench.server.first["outcome"] = [of_a_proxy(413)]
    outcome = bench.job()
    assert (outcome.error.code, outcome.retry) == ("proxy_limit", False)
    assert f"{len(bench.server.heard['outcome'][0]):,} bytes" in outcome.error.detail


def test_deleted_files_leave_the_cache_of_the_worker_that_fetched_them(bench, tmp_path):
    other = Bench(bench.server, tmp_path, bench.measurement, "another-token")
    bench.job()
    other.job()
    bench.server.first["files"] = [of_a_proxy(200), of_the_server("not_found", 404)]
    bench.tidy()
    assert bench.cached() == [MODEL, MODEL, EXAMPLES, EXAMPLES]
    assert json.loads(bench.server.heard["files"][0]) == sorted([MODEL_HASH, DATA_HASH])
    bench.server.usual["files"] = json.dumps([DATA_HASH]).encode()
    bench.tidy()
    assert bench.cached() == [MODEL, MODEL, EXAMPLES]

    (stray := bench.folder / MODEL_HASH).touch()
    for entry in bench.folder.iterdir():
        os.utime(entry, (0, time.time() - ABANDONED_SECONDS - 1))
    bench.tidy()
    assert (bench.cached(), stray.exists()) == ([MODEL], False)


def test_the_client_waits_as_long_as_it_is_asked_to_but_not_for_a_full_queue(stand_in, monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    connection, later = Connection(stand_in.url, "token", None), {"Retry-After": "7"}
    stand_in.first["jobs"] = [of_a_proxy(429), of_a_proxy(429, **later), of_the_server("busy", 429, **later)]
    assert connection.request("POST", "/v1/jobs").is_success
    assert pauses == [0.05, 7, 7]
    stand_in.first["jobs"] = [of_the_server("queue_full", 429), of_a_proxy(413)]
    with refused("queue_full"):
        connection.request("POST", "/v1/jobs")
    with refused("proxy_limit", "client_max_body_size"):
        connection.request("POST", "/v1/jobs", file=Path(__file__))


def test_a_busy_hub_is_asked_again(stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    name, template = "test-00000-of-00001.parquet", stand_in.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", stand_in.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    stand_in.usual[name], stand_in.headers = EXAMPLES, {"ETag": '"0123"', "X-Repo-Commit": "0" * 40}
    stand_in.first[name] = [of_a_proxy(429)] * 3
    assert hub.download("mnist", "test", tmp_path).read_bytes() == EXAMPLES


def test_a_problem_with_its_own_title_has_its_own_type():
    assert FlatnessError("queue_full", "Wait.", 429).problem.type == "urn:flatness:problem:queue_full"


def test_the_client_imports_nothing_that_windows_lacks():
    script = (
        "import os, sys, celery.app, psutil; del os.sysconf, os.sched_getaffinity;"  # those two ask for the platform
        "sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'pwd', 'grp', 'uvloop']));"
        "import flatness.cli.main, flatness.cli.doctor, flatness.client.client"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


PASSWORD = "se/cr#et?wo@rd;:%"


@pytest.fixture(scope="module")
def tls_redis():
    """Its port and its certificate, which is for `localhost`."""
    require("redis-server and openssl", shutil.which("redis-server") and shutil.which("openssl"))
    with Cluster() as cluster:
        key, certificate, port = cluster.folder / "key", cluster.folder / "certificate", free_port()
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
        subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
        tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
        command = ["redis-server", "--bind", "127.0.0.1", "--port", 0, "--save", "", "--requirepass", PASSWORD, *tls]
        redis = cluster.start("redis", command, cwd=cluster.folder)
        eventually(lambda: "Ready to accept" in redis.log.read_text() or redis.process.poll() is not None)
        require("a Redis with TLS", redis.process.poll() is None)
        yield port, certificate


def test_a_brokers_certificate_and_name_are_verified(tls_redis):
    port, certificate = tls_redis

    def fault(host, query=""):
        return fault_of(celery_for(f"rediss://:{quote(PASSWORD, safe='')}@{host}:{port}/0{query}"))

    assert "certificate verify failed" in fault("localhost")
    assert "mismatch" in fault("127.0.0.1", f"?ssl_ca_certs={certificate}")
    assert fault("localhost", f"?ssl_ca_certs={certificate}") is None
    assert fault("127.0.0.1", "?ssl_cert_reqs=none") is None
    with refused("invalid_setting", "ssl_cert_reqs"):
        fault("localhost", "?ssl_cert_reqs=yes")


def test_the_broker_is_the_one_given_with_its_password_as_typed(tls_redis, monkeypatch):
    port, certificate = tls_redis
    for name in ("CELERY_BROKER_URL", "CELERY_BROKER_WRITE_URL", "CELERY_RESULT_BACKEND"):
        monkeypatch.setenv(name, f"redis://127.0.0.1:{port}/0")
    with celery_for(f"rediss://:{PASSWORD}@localhost:{port}/0?ssl_ca_certs={certificate}") as celery:
        assert fault_of(celery) is None
        celery.send_task(WAKE)
        assert celery.connection_for_read().as_uri() == f"rediss://:**@localhost:{port}/0"


@pytest.mark.parametrize("url", ["redis://:secret/x", "redis://:1/secret", "redis://:secret#x@127.0.0.1:port/0"])
def test_a_malformed_broker_is_refused_without_its_password(url):
    with pytest.raises(FlatnessError, match="invalid_setting") as caught:
        celery_for(url)
    assert "secret" not in str(caught.value)


def test_only_a_urls_user_and_password_are_quoted():
    assert with_quoted_password("postgresql://me:a/b%2F@c@host/db?x=1") == "postgresql://me:a%2Fb%2F%40c@host/db?x=1"
    assert with_quoted_password("sqlite:////home/me@work/db") == "sqlite:////home/me@work/db"


def test_the_watch_on_memory_names_a_large_model(tmp_path, measurement):
    slot = Slot(SlotSettings(device="cpu", job_memory_bytes=1), tmp_path)
    slot._child = Mock(messages=lambda _: (), memory=lambda: 2)
    stored.save(Split.of(np.zeros((4, 3, 12, 12), np.uint8), np.arange(4)), slot.files / DATASET)
    with (slot.files / CHECKPOINT).open("wb") as sparse:
        sparse.truncate(2**30)
    with refused("out_of_memory", "the model, of 1,024 MiB"):
        slot.run(claim_for(measurement), print, lambda: None)
