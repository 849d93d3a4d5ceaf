import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.inputs.awkward import REFUSED_BY_PROBES, written
from tests.material import TEST_DATA
from tests.service.conftest import member, require

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require("chromium", chromium)
    with sync_playwright() as playwright:
        browser, faults = playwright.chromium.launch(executable_path=chromium, args=QUIET), []
        page = browser.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog) or dialog.dismiss())
        page.on(
            "request", lambda request: request.url.startswith(("http://127.0.0.1", "data:")) or faults.append(request)
        )
        expect.set_options(timeout=60_000)
        yield page
        browser.close()
    assert faults == []


def plot_has_loaded(page):
    expect(page.locator("picture img")).not_to_have_js_property("naturalWidth", 0)


def test_a_user_signs_in_uploads_waits_and_reads_a_result_a_check_and_a_study(service, page, tmp_path, early, late):
    client = member(service)
    page.goto(f"{service.url}/datasets")
    for token in ("wrong", client.headers["Authorization"].split()[1]):
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token)
        with page.expect_navigation():
            page.keyboard.press("Enter")
    page.get_by_label("File").set_input_files(TEST_DATA)
    page.get_by_label("Name").fill("clothes")
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("cell", name="1×28×28")).to_be_visible()

    def start(content, epsilon):
        page.goto(f"{service.url}/jobs/new")
        page.get_by_label("Checkpoint").set_input_files(
            {"name": MARKUP, "mimeType": "application/octet-stream", "buffer": content}
        )
        page.get_by_label("Epsilon").fill(epsilon)
        page.get_by_label("Examples").fill("64")
        page.get_by_role("button", name="Start").click()

    start(late.read_bytes(), "8")
    expect(page.get_by_role("alert")).to_contain_text("did you mean 8/255")
    start(written(REFUSED_BY_PROBES["noisy"][0], tmp_path).read_bytes(), "0.1")
    expect(page.locator("main .problem")).to_contain_text("output is random")
    start(late.read_bytes(), "0.1")
    row = page.get_by_role("row", name=re.compile("^Robust loss"))
    expect(row).to_be_visible()  # with no reload
    expect(row).to_contain_text(f"{next(client.jobs.list()).result.robust_loss.low:.3f} to")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.get_by_alt_text("under attack").first).to_be_visible()
    plot_has_loaded(page)

    client.baselines.set("main", early)
    client.check(late, "clothes", baseline="main", labels={"branch": MARKUP}, examples=64, epsilon=0.1)
    page.get_by_role("link", name="Checks").click()
    page.get_by_role("link", name=late.name).click()
    expect(page.get_by_text("Regressed: ")).to_be_visible()
    page.get_by_role("link", name="main", exact=True).click()
    expect(page.get_by_text(f"branch={MARKUP}")).to_be_visible()
    plot_has_loaded(page)

    client.study([early, late], "clothes", examples=64, epsilon=0.1)
    page.get_by_role("link", name="Studies").click()
    page.locator("tbody a").click()
    expect(page.get_by_text("Stop early at epoch-030")).to_be_visible()
    plot_has_loaded(page)
    page.get_by_role("button", name="Sign out").click()
    page.goto(f"{service.url}/studies")
    expect(page.get_by_label("Token")).to_be_visible()
