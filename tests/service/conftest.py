"""Real servers, workers, Redis and PostgreSQL. Tests that need a program skip where it is not installed."""

import copy
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks.cluster import Cluster, Part, eventually, free_port, postgres_programs
from flatness.client.client import Client
from flatness.schema.datasets import BUILT_IN
from flatness.schema.service import JobRequest
from tests.inputs.forms import parquet
from tests.material import ROOT, TEST_DATA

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
def hub(tmp_path_factory, fashion):
    """The hub's file for Fashion-MNIST, served from this machine."""
    source, folder = BUILT_IN["fashion-mnist"], tmp_path_factory.mktemp("hub")
    file = (
        folder / f"datasets/{source.repository}/resolve/{source.revision}" / "fashion_mnist/test-00000-of-00001.parquet"
    )
    file.parent.mkdir(parents=True)
    file.write_bytes(parquet(fashion[0][:30], fashion[1][:30]))

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("ETag", '"0123456789"')
            self.send_header("X-Repo-Commit", source.revision)
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.fixture(scope="session")
def data(fashion):
    return fashion[0][:1000, :, ::2, ::2].copy(), fashion[1][:1000]


@pytest.fixture(scope="session")
def runs(data):
    """Four seeds of a linear model, which measures in no time."""
    images, labels, models = torch.from_numpy(data[0]) / 255, torch.from_numpy(data[1]).long(), []
    for seed in range(4):
        torch.manual_seed(seed)
        models.append(model := nn.Sequential(nn.Flatten(), nn.Linear(196, 10)))
        optimiser = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(100):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
    return models


@pytest.fixture
def saved(tmp_path):
    def save(model, name, scale=1.0, shunned=None):
        model = copy.deepcopy(model)
        for parameter in model.parameters():
            parameter.data *= scale
        if shunned is not None:
            model[1].bias.data[shunned] -= 2
        torch.jit.script(model).save(tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def service(hub):
    """`flatness serve`, as it comes."""
    with cluster_of("embedded").serve(environment=hub) as cluster:
        yield stocked(cluster)


@pytest.fixture(scope="module", params=["embedded", "networked"])
def server(request):
    """A server with no worker, for tests that play the worker's part."""
    with cluster_of(request.param, lease_seconds=2, max_upload_bytes=3_000_000, max_queued_jobs=6).serve(
        workers=0
    ) as cluster:
        yield stocked(cluster)


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    """Puts the manual's proxy before a cluster. In `more` directives, PASS hands a request on."""
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    require("nginx", program)
    manual = re.search("```nginx\n(.*?)```", (ROOT / "docs" / "operations.md").read_text(), re.DOTALL)[1]

    @contextmanager
    def before(cluster, more="", *, tls=True):
        folder, port = tmp_path_factory.mktemp("nginx"), free_port()
        key = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
        )
        subprocess.run(
            ["openssl", *key.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
            cwd=folder,
            capture_output=True,
            check=True,
        )
        block = manual.replace("443 ssl", f"127.0.0.1:{port}{' ssl' * tls}").replace("/etc/ssl/flatness", str(folder))
        block = block.replace("http://127.0.0.1:8000", cluster.url)
        # From another address than the server's, as on another machine.
        block = block.replace("proxy_pass", "proxy_bind 127.0.0.2; proxy_pass")
        if more:
            passing = f"rewrite ^/flatness(.*) $1 break; proxy_pass {cluster.url};"
            block = re.sub("client_max_body_size.*", more.replace("PASS", passing), block)
        temporary = "".join(
            f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}} "
            f"http {{ access_log off; {temporary} limit_req_zone $server_port zone=rare:1m rate=40r/m; {block} }}"
        )
        part = Part([program, "-e", "stderr", "-c", folder / "nginx.conf"], folder / "log")
        try:
            eventually(lambda: (folder / "pid").exists() or part.process.poll() is not None)
            assert part.process.poll() is None, part.log.read_text()
            url = f"http{'s' * tls}://127.0.0.1:{port}/flatness"
            yield SimpleNamespace(url=url, certificate=folder / "cert.pem", log=part.log)
        finally:
            part.kill()

    return before


@pytest.fixture(scope="session")
def proxy(service, nginx):
    with nginx(service) as proxy:
        yield proxy
