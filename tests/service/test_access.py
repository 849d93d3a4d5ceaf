import socket

import httpx
import pytest

from tests.material import TEST_DATA, TRAIN_DATA, refused
from tests.service.conftest import member, submit


def test_every_endpoint_but_health_wants_a_token(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": "Bearer wrong"}) as stranger:
        paths = stranger.get("/openapi.json").json()["paths"]
        statuses = {path: {stranger.request(method, path).status_code for method in paths[path]} for path in paths}
    assert {path for path, found in statuses.items() if found != {401}} == {"/healthz", "/readyz"}


@pytest.mark.parametrize(
    ("path", "role", "length", "status"),
    [
        ("checkpoints", None, 1000, 401),
        ("datasets?name=a", "read_only", 1000, 403),
        ("checkpoints", "user", 10**12, 413),
        ("jobs", "user", 2 * 10**6, 413),
    ],
)
def test_a_request_is_refused_before_its_body_is_read(server, path, role, length, status):
    token = f"Authorization: {member(server, role).headers['Authorization']}\r\n" if role else ""
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(f"POST /v1/{path} HTTP/1.1\r\nHost: x\r\n{token}Content-Length: {length}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_one_project_cannot_see_or_use_anothers_even_knowing_a_hash(server, late):
    owner, other = member(server), member(server)
    owner.datasets.upload("secret", TEST_DATA)
    job = submit(owner, late, dataset="secret")
    owner.baselines.set("main", late)
    other.datasets.upload("own", TRAIN_DATA)
    for path in (
        f"jobs/{job.id}",
        f"jobs/{job.id}/measurement",
        f"checkpoints/{job.checkpoint}",
        "datasets/secret",
        "baselines/main",
    ):
        assert server.http.get(f"/v1/{path}", headers=other.headers).status_code == 404
    request = {"checkpoint": job.checkpoint, "dataset": "own"}
    assert server.http.post("/v1/jobs", json=request, headers=other.headers).json()["code"] == "unknown_checkpoint"
    with refused("not_found"):
        other.jobs.cancel(job.id)
    assert list(other.jobs.list()) == list(other.checkpoints.list()) == list(other.baselines.list()) == []
    other.datasets.upload("secret", TEST_DATA)
    assert submit(other, late, dataset="secret").id != job.id


def test_roles_limit_and_revoking_ends_a_token_that_is_stored_only_as_a_hash(server, late):
    reader = member(server, "read_only", "default")
    assert [each.name for each in reader.datasets.list()] == ["fashion-mnist"]
    for attempt in (
        lambda: reader.datasets.delete("fashion-mnist"),
        lambda: member(server).tokens.create("mine", "admin"),
    ):
        with refused("forbidden"):
            attempt()
    token = reader.headers["Authorization"].split()[1].encode()
    assert not any(token in file.read_bytes() for file in server.folder.rglob("*") if file.is_file())
    server.client.tokens.delete(next(each.id for each in server.client.tokens.list() if each.role == "read_only"))
    with refused("unauthorized"):
        list(reader.datasets.list())


def test_a_cookie_is_not_the_token_and_changes_nothing_for_another_site(server):
    user = member(server)
    token = user.headers["Authorization"].split()[1]
    with httpx.Client(base_url=server.url) as browser:
        assert browser.get("/checks?cursor=a").headers["location"] == "/sign-in?next=%2Fchecks%3Fcursor%3Da"
        signed_in = browser.post("/sign-in", data={"token": token, "next": "//elsewhere.example"})
        cookie = signed_in.headers["set-cookie"]
        assert (signed_in.headers["location"], token in cookie) == ("/", False)
        assert "HttpOnly" in cookie
        assert "SameSite=lax" in cookie
        assert browser.get("/v1/jobs").status_code == 200
        assert browser.post("/v1/jobs/x/cancel").status_code == 401
        assert browser.post("/v1/jobs/x/cancel", headers={"X-Flatness-Page": "1"}).status_code == 404
        copied = {"Cookie": f"flatness_session={browser.cookies['flatness_session']}"}
        browser.post("/sign-out")
        assert browser.get("/v1/jobs", headers=copied).status_code == 401
        assert browser.post("/sign-in", data={"token": token}, follow_redirects=True).url.path == "/"
        server.client.tokens.delete(next(server.client.tokens.list()).id)
        assert browser.get("/v1/jobs").status_code == 401


def test_metrics_and_workers_are_a_projects_own(server, late):
    mine, theirs = member(server), member(server)
    theirs.datasets.upload("fashion-mnist", TEST_DATA)
    submit(theirs, late)
    for client, device in ((mine, "cpu"), (theirs, "cuda:0")):
        beat = {"name": "same", "device": device, "confined": True}
        server.http.post("/v1/workers/heartbeat", json=beat, headers=member(server, "worker", client.project).headers)
    assert [[worker.device for worker in client.workers()] for client in (mine, theirs)] == [["cpu"], ["cuda:0"]]
    own, other, whole = (
        server.http.get("/metrics", headers=client.headers).text
        for client in (mine, theirs, member(server, "read_only", "*"))
    )
    assert ('{status="queued"} 0' in own, '{status="queued"} 1' in other) == (True, True)
    assert [word in text for text in (own, whole) for word in ("cuda", "request_seconds")] == [False, False, True, True]
