"""Heavy work waits for its turn, holds up nobody else, and is dropped when its caller has gone."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import uvicorn

from app.api import create_api
from app.datasets import service as datasets
from app.http import lanes
from app.services import Services
from benchmarks.cluster import eventually
from flatness.errors import FlatnessError
from flatness.service.settings import ServerSettings


@pytest.fixture
def server(tmp_path, monkeypatch):
    """In this process, with a decoder that works until it is released or unwanted."""
    state = SimpleNamespace(released=threading.Event(), begun=[], dropped=[])

    def decode(file, decoding, folder, unwanted):
        state.begun.append(name := file.read_text())
        while name != "quick" and not (state.released.is_set() or unwanted.wait(0.01)):
            pass
        state.dropped += [name] * unwanted.is_set()
        raise FlatnessError("damaged_dataset", name)

    monkeypatch.setattr(datasets, "decode", decode)
    monkeypatch.setattr(lanes, "MOST_WAITING", 45)
    api, listener = create_api(Services(ServerSettings(token="token"))), socket.create_server(("127.0.0.1", 0))
    running, state.port = uvicorn.Server(uvicorn.Config(api, log_config=None, ws="none")), listener.getsockname()[1]
    (thread := threading.Thread(target=running.run, args=([listener],))).start()
    headers = {"Authorization": "Bearer token"}
    with httpx.Client(
        base_url=f"http://127.0.0.1:{state.port}", headers=headers, timeout=20, verify=False
    ) as state.http:
        yield state
        state.released.set()
    running.should_exit = True
    thread.join()


def test_one_projects_uploads_hold_up_no_lease_no_probe_and_no_other_project(server):
    http = server.http
    other = {"Authorization": f"Bearer {http.post('/v1/tokens', json={'name': 'a', 'project': 'b'}).json()['token']}"}
    with ThreadPoolExecutor(46) as pool:
        uploads = [pool.submit(http.post, "/v1/datasets?name=a", content="slow") for _ in range(46)]
        (refused,) = eventually(lambda: [each.result() for each in uploads if each.done()])
        assert (refused.json()["code"], refused.headers["retry-after"]) == ("busy", "2")
        assert http.get("/readyz").is_success
        assert http.post("/v1/workers/jobs/none/lease", json={"attempt": 1}).json()["code"] == "lease_lost"
        assert http.get("/v1/jobs", headers=other).is_success
        assert http.post("/v1/datasets?name=a", content="quick", headers=other).json()["detail"] == "quick"
        assert server.begun == ["slow", "quick"]
        server.released.set()


def test_work_is_dropped_when_its_caller_has_gone(server):
    def upload(name):
        connection = socket.create_connection(("127.0.0.1", server.port))
        head = "POST /v1/datasets?name=a HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer token"
        connection.sendall(f"{head}\r\nContent-Length: {len(name)}\r\n\r\n{name}".encode())
        return connection

    with upload("running"):
        eventually(lambda: server.begun)
        with upload("waiting"):
            time.sleep(0.1)
        time.sleep(0.1)
    server.http.post("/v1/datasets?name=a", content="quick")
    assert (server.begun, server.dropped) == (["running", "quick"], ["running"])
