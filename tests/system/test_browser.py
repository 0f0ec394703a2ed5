"""Tests MLflow's UI and the report in Chromium. Screenshots are saved in SEALTUNE_SCREENSHOTS, if it is set."""

import base64
import json
import os
import re
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from sklearn.tree import DecisionTreeClassifier

import sealtune
from support import (
    QUICK,
    find_free_port,
    find_runs,
    make_customer_frame,
    run_cli,
    run_mlflow_server,
    start_cli,
    wait_for_cli,
)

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


@pytest.fixture(params=["local", "remote"])
def open_ui(request, databases, tmp_path, monkeypatch):
    """Return a function that gives the URL which `sealtune ui` prints, with a local or a remote store."""
    with ExitStack() as stack:
        if request.param == "remote":
            monkeypatch.setenv("MLFLOW_TRACKING_URI", stack.enter_context(run_mlflow_server(tmp_path / "server")))

        def get_url(name):
            if request.param == "remote":
                return run_cli("ui", name, "--json").json["url"]
            ui = start_cli("ui", name, "--port", find_free_port(), "--json")
            stack.callback(wait_for_cli, ui)
            stack.callback(ui.terminate)
            return json.loads(ui.stdout.readline())["url"]

        yield get_url


def expect_leaderboard(page):
    for column in ("val_f1", "depth"):
        expect(page.get_by_role("columnheader", name=column).first).to_be_visible()


def expect_members(page, members):
    for member in members:
        name = "the boosted trees" if member["baseline"] else f"trial {member['trial']}"
        paragraph = page.get_by_text(f"Member: {name}, with weight {member['weight']} and validation F1")
        expect(paragraph).to_contain_text(f"{member['val_f1']:.3f}")
        expect(paragraph.get_by_role("link", name=name)).to_be_visible()


def test_review_loop_from_an_interrupted_search_to_a_final_ensemble(open_ui, page):
    def fit(params, train, validation):
        if params["depth"] == 9:
            raise RuntimeError("<b>depth</b> 9 does *not* fit")
        if params["depth"] == 2 and Path("interrupt").exists():
            time.sleep(3)  # a shorter trial gets its run only when it ends
            raise KeyboardInterrupt
        return DecisionTreeClassifier(max_depth=params["depth"], random_state=0).fit(train.matrix, train.labels)

    def tune():
        settings = {"space": {"depth": (1, 9)}, "enqueue": [{"depth": depth} for depth in (9, 3, 2, 4)], "trials": 5}
        settings |= {"fit": fit, "baselines": True, "folds": 2, "workers": 0, "prune": False}
        return sealtune.tune(make_customer_frame(), name="s", target="churned", **settings)

    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        tune()
    url = open_ui("s")
    page.goto(url)
    expect_leaderboard(page)
    expect(page.get_by_role("link", name="trial 3 (interrupted)")).to_be_visible()
    save_screenshot(page, "interrupted")
    page.get_by_role("link", name="trial 1 (fail)").click()
    expect(page.get_by_text("This trial failed: RuntimeError: <b>depth</b> 9 does *not* fit")).to_be_visible()
    save_screenshot(page, "failed")
    follow_link(page, "Leaderboard")
    expect_leaderboard(page)

    # MLflow stores the columns only on this click. Without it, the link in the description restores them.
    page.reload()
    follow_link(page, "Leaderboard")
    expect_leaderboard(page)
    page.get_by_role("button", name="Override saved view").click()
    page.reload()
    expect_leaderboard(page)
    page.get_by_role("link", name="trial 2").click()
    expect(page.get_by_role("link", name="Leaderboard")).to_be_visible()
    page.go_back()
    expect_leaderboard(page)

    Path("interrupt").unlink()
    study = tune()
    members = study.select(ensemble=True, threshold=0.3125)["members"]
    test_f1 = study.test().f1
    study.finalize()
    study.promote()
    page.reload()
    expect_leaderboard(page)
    expect(page.get_by_role("link", name=re.compile("interrupted"))).to_have_count(0)
    expect(page.get_by_text(f"0.3125 has test F1 {test_f1:.3f} for the same recipe before the final")).to_be_visible()
    save_screenshot(page, "champion")
    for name in ("s v1", "Its members", "Leaderboard"):
        expect(page.get_by_role("link", name=name).first).to_be_in_viewport(ratio=0.9)
    follow_link(page, "Its members")
    expect_members(page, members)
    page.get_by_role("link", name="the boosted trees").scroll_into_view_if_needed()
    save_screenshot(page, "ensemble")
    follow_link(page, "trial 0")  # its logged model was superseded and deleted
    expect(page.get_by_text("first_fold_f1").first).to_be_attached()
    expect(page.get_by_text(re.compile("error|not found", re.IGNORECASE))).to_have_count(0)
    page.get_by_role("link", name="Leaderboard").scroll_into_view_if_needed()
    save_screenshot(page, "superseded")
    follow_link(page, "Leaderboard")
    follow_link(page, "The study's verdict")
    expect(page.get_by_text("lower is better").first).to_be_attached()
    expect(page.get_by_text("val_measure").first).to_be_attached()
    save_screenshot(page, "verdict")
    follow_link(page, "Leaderboard")
    follow_link(page, "s v1")
    expect(page.get_by_text(f"Test: for the same recipe before the final fit, F1 {test_f1:.3f}")).to_be_visible()
    expect_members(page, members)
    save_screenshot(page, "final-version")

    page.goto(study.report().as_uri())
    assert "`" not in page.inner_text("body")
    save_screenshot(page, "report")
    page.get_by_role("link", name=f"trial {members[1]['trial']}").click()
    expect(page.locator("tr:target")).to_contain_text("member")
    save_screenshot(page, "members")

    threshold = study.select(trial=0, min_recall=0.6)["threshold"]
    study.promote("other")
    study.select(threshold=threshold)
    study.promote("other")
    page.goto(f"{url.partition('#')[0]}#/models/other/versions/1")
    expect(page.get_by_text(f"Rule: the fixed threshold {threshold}")).to_be_visible()
    expect(page.get_by_text("a recall of at least")).to_have_count(0)


def test_report_of_a_pruned_search_says_that_it_plots_the_first_fold(databases, page):
    settings = QUICK | {"trials": 12, "max_epochs": 3, "prune": True}
    page.goto(sealtune.tune(make_customer_frame(), name="s", **settings).report().as_uri())
    expect(page.get_by_text("the first fold alone")).to_be_visible()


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
