"""The service behind a real nginx with TLS and a path prefix, as docs/operations.md sets it up."""

import re
import ssl

import httpx
import pytest

from benchmarks.cluster import TOKEN
from flatness.client.client import Client
from tests.material import BRIEF, TEST_DATA, refused
from tests.service.conftest import member, submit


def test_links_redirects_and_the_cookie_follow_the_proxy(service, proxy, late):
    client = member(service, project="default")
    job = submit(client, late, **BRIEF)
    with httpx.Client(base_url=proxy.url, verify=ssl.create_default_context(cafile=proxy.certificate)) as browser:
        assert browser.get("/jobs?cursor=z").headers["location"] == "/flatness/sign-in?next=%2Fjobs%3Fcursor%3Dz"
        signed_in = browser.post("/sign-in", data={"token": TOKEN, "next": "/jobs"})
        assert signed_in.headers["location"] == "/flatness/jobs"
        assert {"Secure", "Path=/flatness"} <= {*signed_in.headers["set-cookie"].split("; ")}
        assert browser.get(f"/v1/jobs/{job.id}?wait=60").json()["url"] == f"{proxy.url}/jobs/{job.id}"
        again = browser.post(
            "/v1/jobs", json={"checkpoint": job.checkpoint, "dataset": job.dataset, **BRIEF}, headers=client.headers
        )
        assert again.headers["location"] == f"/flatness/v1/jobs/{job.id}"
        for path in ("/", f"/jobs/{job.id}", "/jobs/new", "/datasets", "/docs"):
            links = re.findall(
                r"""(?:href=|src=|srcset=|action=|url: )["'](/[^"']*)""", browser.get(path).raise_for_status().text
            )
            assert {link.split("/")[1] for link in links} == {"flatness"}, path
        assert browser.get("/static/pages.js").is_success


def test_a_client_trusts_a_private_certificate_only_when_told_to(service, proxy, monkeypatch):
    with refused("server_unreachable", "SSL_CERT_FILE"):
        Client(proxy.url, TOKEN, retry_seconds=0).workers()
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate))
    assert [each.name for each in Client(proxy.url, TOKEN).workers()] == [
        each.name for each in member(service).workers()
    ]
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.log))
    with refused("invalid_setting", "SSL_CERT_FILE"):
        Client(proxy.url, TOKEN)


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
@pytest.mark.slow
def test_a_worker_keeps_its_job_through_a_proxys_429s_and_names_its_413(server, nginx, late):
    limits = "location ~ /lease$ { limit_req zone=rare; limit_req_status 429; PASS } client_max_body_size 60k;"
    with nginx(server, limits, tls=False) as proxy:
        server.add_worker(server=proxy.url)
        small, large = (submit(server.client, late, epsilon=0.02, examples=count).id for count in (128, 1000))
        assert (job := server.client.jobs.wait(small)).status == "succeeded"
        failed = server.client.jobs.wait(large)
        assert (job.attempt, failed.attempt, failed.error.code) == (1, 1, "proxy_limit")
        assert "limiting requests" in proxy.log.read_text()
        with Client(proxy.url, TOKEN) as client, refused("proxy_limit"):
            client.datasets.upload("large", TEST_DATA)
