"""Tests MLflow's UI and the report in Chromium. Screenshots are saved in SEALTUNE_SCREENSHOTS, if it is set."""

import base64
import json
import os
import re
import shutil
from pathlib import Path

import pytest

import sealtune
from support import QUICK, find_free_port, find_runs, make_customer_frame, start_cli, wait_for_cli

pytestmark = [pytest.mark.system, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]
OFFLINE_FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=90_000)


@pytest.fixture
def page():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        new_page = browser.new_page(viewport={"width": 1440, "height": 800})
        new_page.set_default_timeout(90_000)
        yield new_page
        browser.close()


def save_screenshot(page, name):
    if directory := os.environ.get("SEALTUNE_SCREENSHOTS"):
        page.screenshot(path=Path(directory) / f"{name}.png")


def follow_link(page, name):
    """Open the link in the current tab, ignoring its `target`."""
    page.goto(page.get_by_role("link", name=name).first.evaluate("link => link.href"))


def test_ui_url_opens_the_runs_table_and_all_links_resolve(study, page):
    test_f1, promotion = study.test().f1, study.promote()
    ui = start_cli("ui", "churn", "--port", find_free_port(), "--json")
    try:
        link = json.loads(ui.stdout.readline())["url"]
        sealtune.tune("churn.csv", name="meanwhile", **QUICK)  # a running UI does not block writes
        page.goto(link)
        names = page.get_by_role("link", name=re.compile(r"trial \d"))
        expect(names).to_have_count(4)
        save_screenshot(page, "runs")
        sorted_links = sorted(names.all(), key=lambda name: name.bounding_box()["y"])
        trial_numbers = [int(re.search(r"trial (\d+)", name.inner_text())[1]) for name in sorted_links]
        assert study.trials.val_f1[trial_numbers].is_monotonic_decreasing
        assert sorted_links[0].inner_text().startswith("★")
        for column in ("val_f1", "first_fold_f1", "dropout", "weight_decay", "norm"):
            expect(page.get_by_role("columnheader", name=column).first).to_be_in_viewport(ratio=0.9)

        page.reload()
        page.get_by_role("button", name=re.compile("Views|Leaderboard")).click()
        page.get_by_role("menuitem", name="Leaderboard").or_(
            page.get_by_role("menuitemcheckbox", name="Leaderboard")
        ).click()
        expect(page.get_by_role("columnheader", name="first_fold_f1").first).to_be_visible()
        page.get_by_role("link", name=re.compile("★")).click()
        for linked in ("churn.csv", f"trial-{trial_numbers[0]}", "test_f1", f"v{promotion.version}"):
            expect(page.get_by_text(linked).first).to_be_attached()
        save_screenshot(page, "winner")

        follow_link(page, f"trial-{trial_numbers[0]}")
        expect(page.get_by_text("About this logged model")).to_be_visible()
        expect(page.get_by_text(f"v{promotion.version}").first).to_be_visible()
        expect(page.get_by_text("Not registered")).to_have_count(0)
        save_screenshot(page, "model")

        (parent,), runs = find_runs("churn", "study"), [run.info.run_id for run in find_runs("churn")]
        base_url, experiment = link.partition("/#")[0], parent.info.experiment_id
        page.goto(link)
        follow_link(page, "The study's verdict")
        expect(page.get_by_text("optimistic because it was chosen")).to_be_visible()
        save_screenshot(page, "parent")
        page.goto(link)
        follow_link(page, "Its report")
        expect(page.locator("iframe")).to_be_visible()
        # Playwright cannot access MLflow's sandboxed iframe, so fetch its source instead.
        assert f"<b>{test_f1:.3f}</b>" in page.locator("iframe").evaluate(
            "async frame => (await fetch(frame.src)).text()"
        )

        query = f"runs={json.dumps(runs)}&experiments={json.dumps([experiment])}"
        page.goto(f"{base_url}/#/compare-runs?{query}")
        for axis in ("dropout", "first_fold_f1"):
            expect(page.locator(".parcoords .axis-title", has_text=axis)).to_be_attached()
        save_screenshot(page, "parallel")
        page.goto(
            f"{base_url}/#/metric?{query}&metric=%22epoch/val_loss%22&plot_metric_keys=%5B%22epoch/val_loss%22%5D"
        )
        lines = page.locator(".scatterlayer .js-line")
        expect(lines.nth(3)).to_be_attached()
        assert sum(width > 10 for width in lines.evaluate_all("lines => lines.map(line => line.getBBox().width)")) >= 4
        save_screenshot(page, "curves")

        page.goto(f"{base_url}/#/models/churn/versions/1")
        for linked in ("champion", f"trial {trial_numbers[0]}", "test_summary", "libraries"):
            expect(page.get_by_text(linked).first).to_be_attached()
        save_screenshot(page, "version")
    finally:
        ui.terminate()
        assert wait_for_cli(ui).returncode == 0


def test_leaderboard_leads_to_a_champion_at_a_selected_threshold(study, page):
    study.select(threshold=0.5)
    test_f1 = study.test().f1
    study.promote()
    ui = start_cli("ui", "churn", "--port", find_free_port(), "--json")
    try:
        page.goto(json.loads(ui.stdout.readline())["url"])
        names = page.get_by_role("link", name=re.compile(r"trial \d"))
        expect(names).to_have_count(5)
        expect(page.get_by_role("link", name=re.compile(r"★ trial \d at threshold 0\.5"))).to_be_in_viewport()
        save_screenshot(page, "champion")
        expect(page.get_by_text(f"at threshold 0.5 has test F1 {test_f1:.3f}")).to_be_visible()
        for name in ("churn v1", "Its trial", "Its report"):
            expect(page.get_by_role("link", name=name).first).to_be_in_viewport(ratio=0.9)
        follow_link(page, "churn v1")
        expect(page.get_by_text(f"Test: F1 {test_f1:.3f}")).to_be_visible()
    finally:
        ui.terminate()
        assert wait_for_cli(ui).returncode == 0


def test_report_shows_each_command_with_its_recall_on_a_phone(study, page):
    study.select(false_alarm_cost=25, miss_cost=400)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(study.report().as_uri())
    for row in page.locator(".thresholds tr:has(code)").all():
        row.scroll_into_view_if_needed()
        expect(row.locator("code")).to_be_in_viewport(ratio=0.99)
        expect(row.locator("td").nth(2)).to_be_in_viewport(ratio=0.99)
    save_screenshot(page, "thresholds")
    expect(page.locator(".thresholds tr", has_text="best F1")).to_contain_text("sealtune select churn")


def test_multiclass_report_names_macro_f1_and_clips_no_chart_text(databases, page):
    rows = make_customer_frame(3000)
    rows["churned"] = rows.usage.rank(pct=True).mul(4.99).astype(int)
    space = {"dropout": (0.1, 0.1001), "norm": "none"}  # similar scores, whose tick labels have many digits
    page.goto(sealtune.tune(rows, name="five", space=space, **QUICK | {"max_epochs": 3}).report().as_uri())
    assert not re.search("Validation F1", page.inner_text("body"))
    for source in page.evaluate("[...document.images].map(image => image.src)"):
        page.set_content(base64.b64decode(source.partition(",")[2]).decode())
        chart = page.locator("svg").bounding_box()
        for box in page.evaluate("[...document.querySelectorAll('text')].map(t => t.getBoundingClientRect().toJSON())"):
            assert box["left"] >= chart["x"] - 1
            assert box["top"] >= chart["y"] - 1


def test_report_is_legible_at_all_widths_and_makes_no_requests(study, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(study.report().as_uri())
    for width in (390, 625, 1440):  # a phone, MLflow's artifact pane, a laptop
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        charts = page.evaluate("[...document.images].map(image => [image.src, image.width, image.naturalWidth])")
        assert len(charts) == 4 + len(study.params)
        for source, rendered_width, natural_width in charts:
            svg = base64.b64decode(source.partition(",")[2]).decode()
            points = min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg)))
            assert points * 4 / 3 * rendered_width / natural_width >= 11
    assert not [url for url in requested if url.startswith("http")]
