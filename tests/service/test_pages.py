"""The pages in a real browser, behind a proxy with a path prefix."""

import json
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from flatness.reports.studies import study_csv
from flatness.schema.service import JobRequest
from tests.service.conftest import member, require

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
BRIEF = {"measures": "robust_loss", "epsilon": 0.01, "examples": 32}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require("chromium", chromium)
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium, args=QUIET))
        browser.close()


@pytest.fixture
def stranger(browser, proxy):
    """A page that confirms what it is asked, and notes the `questions`, and the `uploads` that it makes."""
    page, faults = browser.new_page(base_url=f"{proxy.url}/", ignore_https_errors=True), []
    page.questions, page.uploads = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda it: (page.questions if it.type == "confirm" else faults).append(it.message) or it.accept())
    page.on("request", lambda it: it.url.startswith((f"{proxy.url}/", "data:")) or faults.append(it))
    page.on("request", lambda it: "/v1/checkpoints?" in it.url and page.uploads.append(it))
    page.on("response", lambda it: it.status < 500 or faults.append(it))
    expect.set_options(timeout=30_000)
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def arrays(tmp_path_factory, data):
    np.savez(file := tmp_path_factory.mktemp("data") / "small.npz", x=data[0], y=data[1])
    return file


@pytest.fixture(scope="module")
def client(service, arrays):
    client = member(service)
    client.datasets.upload("small", arrays)
    return client


@pytest.fixture
def page(stranger, client):
    stranger.request.post("sign-in", form={"token": token_of(client)}, max_redirects=0)
    return stranger


def token_of(client):
    return client.headers["Authorization"].split()[1]


def fill(page, **fields):
    for label, value in fields.items():
        page.get_by_label(label, exact=True).fill(value)


def press(page, name):
    page.locator("main").get_by_role("button", name=name, exact=True).or_(
        page.get_by_role("link", name=name, exact=True)
    ).click()


def losses_alone(page, examples="32"):
    fill(page, Epsilon="0.01", Examples=examples)
    for measure in ("Average-case flatness", "Worst-case flatness"):
        page.get_by_role("checkbox", name=measure, exact=True).uncheck()


def measured(client, model, **options):
    fields = {"checkpoint": client.checkpoints.upload(model).id, "dataset": "small"}
    return client.jobs.wait(client.jobs.submit(JobRequest.parse(fields | BRIEF | options)).id)


def test_a_shared_link_leads_through_signing_in_and_a_reader_gets_no_form(service, stranger, client, runs, saved):
    job, page = measured(client, saved(runs[0], "模型.pt")), stranger
    page.goto(f"v1/jobs/{job.id}/plot.svg")
    for token in ("wrong", token_of(member(service, "read_only", client.project))):
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token)
        with page.expect_navigation():
            page.keyboard.press("Enter")
    assert "模型.pt on small" in page.content()
    page.goto(f"jobs/{job.id}")
    expect(page.locator("main").get_by_role("button")).to_have_count(0)
    with page.expect_download() as download:
        press(page, "SVG")
    assert download.value.suggested_filename == "模型-pt-on-small.svg"
    page.goto("jobs/new")
    expect(page.locator("main")).to_contain_text("may only read")
    page.get_by_role("button", name="Sign out").click()
    page.goto("studies")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_new_job_measures_what_was_chosen_last_and_a_failed_one_can_be_changed(page, client, arrays, runs, saved):
    client.datasets.upload("small-train", arrays)
    earlier, model = client.checkpoints.upload(saved(runs[1], "earlier.pt")), saved(runs[2], "dead.pt", 0)
    page.goto("jobs/new")
    expect(page.get_by_label("Dataset")).to_have_value("small/test")
    expect(page.get_by_label("Epsilon", exact=True)).to_have_accessible_description(re.compile("Empty takes 8/255"))
    upload = {"name": MARKUP, "mimeType": "application/octet-stream", "buffer": model.read_bytes()}
    page.get_by_label("Checkpoint").set_input_files(upload)
    for epsilon, examples, words in (
        ("8", "", "did you mean 8/255"),
        ("0.01", "many", "Examples: 'many' is not a whole"),
    ):
        fill(page, Epsilon=epsilon, Examples=examples)
        press(page, "Start")
        expect(page.get_by_role("alert")).to_contain_text(words)
    assert page.uploads == []
    losses_alone(page)
    press(page, "Start")
    expect(page.locator("main .problem")).to_contain_text("set “The model may be untrained”")  # with no reload
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)

    for is_repeated in (False, True):
        press(page, "Change and run again")
        expect(page.get_by_label("Epsilon", exact=True)).to_have_value("0.01")
        page.get_by_label("Checkpoint").set_input_files(upload)
        page.get_by_label("Or an earlier upload").select_option(earlier.id)
        press(page, "Start")
        expect(page.get_by_role("heading", level=1)).to_have_text("earlier.pt")
        expect(page.get_by_text("were submitted before")).to_have_count(int(is_repeated))
    job = next(client.jobs.list())
    assert (job.settings.measures, len(page.uploads)) == (("robust_loss",), 1)
    expect(page.get_by_role("row", name=re.compile("^Robust loss"))).to_contain_text(
        f"{job.result.robust_loss.low:.3f} to"
    )
    for name in ("By class", "Where the attack did most"):
        expect(page.get_by_role("heading", name=name)).to_be_visible()
    expect(page.get_by_role("columnheader", name="More search")).to_be_visible()
    press(page, "Delete")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    assert job.id not in {each.id for each in client.jobs.list()}


def test_advice_can_be_typed_in_and_a_landscape_offers_no_preset(page, client, late):
    page.goto(f"checkpoints/{client.checkpoints.upload(late).id}")
    press(page, "Measure")
    page.get_by_label("Dataset").select_option("cifar10/test")
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("Upload it under Datasets, with the name cifar10.")
    page.get_by_label("Dataset").select_option("fashion-mnist/test")
    page.get_by_text("More options").click()
    page.get_by_label("Preset").select_option("paper")
    page.get_by_label("Analysis").select_option("random")
    expect(page.get_by_label("Preset")).to_be_hidden()
    fill(page, Normalise="mean [0.0] and std [1.0]", Points="3", Directions="1", Examples="4", Epsilon="0")
    press(page, "Start")
    expect(page.locator("main")).to_contain_text(
        "On fashion-mnist, 4 test examples, L∞ ε = 0, direction random, length 0.5, normalize none"
    )


def test_jobs_of_different_pages_are_compared_and_what_differs_is_named(page, client, runs, saved):
    first, second = (measured(client, saved(runs[n], "model.pt", 1.5), seed=7) for n in (0, 1))
    other = measured(client, saved(runs[1], "model.pt", 1.5), seed=7, worst_radius=0.01, epsilon=0.3)
    page.goto("jobs?q=MODEL&limit=2")
    expect(page.locator("tbody tr").first).to_contain_text(
        re.compile("seed 7.*worst radius 0.01.*saturated", re.DOTALL)
    )
    page.locator(f"#pick-{second.id}").check()
    press(page, "Older →")
    page.locator(f"#pick-{first.id}").check()
    press(page, "Compare the ticked jobs")
    expect(page.get_by_text("In robust error, model.pt (")).to_be_visible()
    expect(page.get_by_role("region", name="Paired differences")).to_contain_text(first.checkpoint[:8])
    page.goto(f"jobs/compare?job={second.id}&job={other.id}")
    expect(page.locator("main .problem")).to_contain_text("differ in ε, worst-case radius")
    expect(page.get_by_role("columnheader", name="Rank")).to_have_count(0)


def test_a_baseline_is_set_checked_moved_and_its_history_shows_each_checks_own_change(page, client, runs, saved):
    good, bad = saved(runs[0], "good.pt"), saved(runs[0], "bad.pt", shunned=[0, 1, 2, 3])
    page.goto("baseline")
    page.get_by_label("Checkpoints").set_input_files(good)
    fill(page, Name="main branch")
    press(page, "Set")
    expect(page.get_by_role("alert")).to_contain_text("Name: 'main branch' is not a name of up to 63 letters")
    fill(page, Name="main")
    press(page, "Set")
    press(page, "New check")
    page.get_by_label("Checkpoint", exact=True).set_input_files(bad)
    losses_alone(page, "256")
    page.get_by_label("Dataset").select_option("small/test")
    fill(page, Labels=f"commit=4e1f9a0b\nbranch={MARKUP}")
    page.get_by_text("Policy", exact=True).click()
    page.locator("[name='policy.limits.clean_error']").fill("0.9")
    press(page, "Start")
    expect(page.get_by_text("Regressed: ")).to_be_visible()
    press(page, "Make it the baseline")
    expect(page.get_by_label("Labels")).to_have_value(re.compile("^commit=4e1f9a0b"))
    press(page, "Set")
    expect(page.get_by_role("region", name="Moves").get_by_role("link")).to_have_text(["bad.pt", "good.pt"])
    better = client.check(good, "small", baseline="main", **BRIEF | {"examples": 128, "measures": "worst_flatness"})
    chart = page.get_by_role("group", name="Robust loss by check")
    expect(chart.locator("a")).to_have_class(["regressed", "passed"])  # with no reload
    expect(chart.locator(".move")).to_have_count(1)
    expect(chart).to_contain_text("4e1f9a0")
    for title in ("Worst-case flatness", "Clean error", "Clean error (limit)", "Robust error of the worst class"):
        expect(page.get_by_role("group", name=f"{title} by check", exact=True)).to_be_visible()
    expect(page.get_by_role("region", name="Checks")).to_contain_text(f"{better.findings[2].value:+.3f}")
    chart.locator("a").first.click()
    expect(page.get_by_text(f"branch={MARKUP}")).to_be_visible()
    page.goto("checks?q=commit=4e1f")
    expect(page.locator("tbody a")).to_have_text(["bad.pt"])
    page.goto(f"checkpoints/{better.candidate.provenance.model_sha256}")
    press(page, "Delete")
    expect(page.get_by_role("alert")).to_contain_text("A baseline")


def test_a_study_is_started_from_a_folder_added_to_and_closed(page, client, tmp_path, runs, saved):
    for seed in (0, 1):
        (tmp_path / "runs" / f"seed{seed}").mkdir(parents=True)
        saved(runs[seed], f"runs/seed{seed}/epoch-1.pt")
    (tmp_path / "runs" / "seed0" / "epoch-0.pt").write_text("version https://git-lfs")
    page.goto("studies/new")
    page.get_by_label("And a folder of runs").set_input_files(tmp_path / "runs")
    losses_alone(page)
    page.get_by_label("Dataset").select_option("small/test")
    page.get_by_label("Keep it open").check()
    press(page, "Start")
    press(page, "Add checkpoints")
    page.get_by_label("Checkpoints", exact=True).set_input_files(saved(runs[2], "seed2-epoch-1.pt"))
    press(page, "Add")
    press(page, "Close")
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    for words in ("32 test examples, L∞ ε = 0.01", "epoch-0 failed", "intervals over seeds", "on held-out examples"):
        expect(page.locator("main")).to_contain_text(words)
    chosen = next(each for each in client.studies.get(page.url[-24:]).result.checkpoints if each.held_out)
    expect(page.get_by_role("row").filter(has_text=chosen.name).last).to_contain_text(
        f"{chosen.held_out.robust_loss.value:.3f}"
    )
    with page.expect_download() as download:
        press(page, "CSV")
    assert download.value.suggested_filename != "table.csv"
    study = client.studies.get(page.url[-24:]).result
    sound = study.model_copy(update={"checkpoints": [each for each in study.checkpoints if each.test]})
    assert download.value.path().read_text().splitlines()[0] == study_csv(sound).splitlines()[0]

    press(page, "Change and run again")
    expect(page.locator("select[multiple] option:checked")).to_have_count(3)
    (result := tmp_path / "epoch-1.json").write_text(json.dumps(chosen.test.model_dump(mode="json")))
    page.goto("studies/new")
    page.get_by_label("Checkpoints", exact=True).set_input_files(result)
    page.get_by_label("Keep it open").check()
    press(page, "Start")
    press(page, "Cancel")
    expect(page.get_by_text("This was cancelled.")).to_be_visible()
    assert "Cancel this study?" in page.questions[-1]


def test_a_plot_on_a_phone_has_text_that_can_be_read(page, client, runs, saved):
    job = measured(client, saved(runs[1], "很长的模型名字" * 8 + ".pt"))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"jobs/{job.id}")
    (image := page.locator("picture img").first).scroll_into_view_if_needed()
    expect(image).to_have_js_property("complete", True)
    source, shown = image.evaluate("it => [it.currentSrc, it.width]")
    page.goto(source)
    whole, *texts = page.locator("svg, text").evaluate_all("all => all.map(it => it.getBoundingClientRect().toJSON())")
    assert "模型" in page.content()
    assert min(min(text["height"], 2 * text["width"]) for text in texts) * shown / whole["width"] >= 9
    assert all(whole["left"] <= text["left"] and text["right"] <= whole["right"] for text in texts)
    rows = sorted((round(text["top"]), text["left"], text["right"]) for text in texts)
    assert all(one[0] < after[0] or one[2] < after[1] for one, after in pairwise(rows))


def test_a_dataset_is_replaced_and_deleted_and_a_phone_needs_no_sideways_scrolling(
    page, client, arrays, tmp_path, data
):
    np.savez(other := tmp_path / "other.npz", x=data[0][:40], y=data[1][:40])
    client.datasets.upload("spare", arrays)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("datasets")
    page.get_by_label("File").set_input_files(other)
    fill(page, Name="spare")
    press(page, "Upload")
    expect(page.get_by_role("alert")).to_contain_text("by ticking “Replace other images of this name”")
    page.get_by_label("Replace other").check()
    press(page, "Upload")
    page.get_by_role("row", name=re.compile("^spare test 40")).get_by_role("button").focus()
    client.datasets.upload("newer", other)
    expect(page.get_by_role("row", name=re.compile("^newer"))).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name=re.compile("^spare"))).to_have_count(0)
    for path in ("jobs", "checks/new", "checks", "baselines", "studies", "checkpoints", "datasets"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
