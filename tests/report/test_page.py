import shutil

import pytest

from sortline.io.csv_files import read_csv_columns
from sortline.io.files import read_json
from sortline.pipeline import paths
from sortline.project.init import init_project
from support.helpers import SPECIAL_CLASS_NAMES, run_stages


def test_run_page_is_self_contained_and_shows_class_names_verbatim(trained_project, browser):
    page, errors, requests = browser.new_page(), [], []
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report_uri := (trained_project / paths.REPORT).as_uri())
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [report_uri]
    assert page.inner_text("h1") == "Version 1 is the champion."
    assert "generated" in page.inner_text(".generated")
    assert set(SPECIAL_CLASS_NAMES) <= set(page.locator("td").all_inner_texts())
    assert f"{read_json(trained_project / paths.METRICS)['map50']:.1%}" in page.inner_text(".cards")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 10
    assert min(widths) > 0


def test_suspects_csv_escapes_formulas_in_class_names(trained_project):
    csv_path = trained_project / paths.EVALUATION / "suspects.csv"
    assert ",=1+1" not in csv_path.read_text(encoding="utf-8")
    assert {cells[0] for _, cells in read_csv_columns(csv_path, ["labelledas"])} >= set(SPECIAL_CLASS_NAMES)


@pytest.mark.parametrize("width", [390, 768, 1280])
def test_run_page_fits_viewport_without_breaking_words(trained_project, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((trained_project / paths.REPORT).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert max(page.locator("td").evaluate_all("cells => cells.map(cell => cell.offsetHeight)")) < 120


def test_qc_page_lists_every_issue_and_disagreement(demo_directory, tmp_path, browser):
    source = shutil.copytree(demo_directory, tmp_path / "photos")
    corrupt_names = [f"{'a-long-name-' * 6}{index}.jpg" for index in range(3)]
    for name in corrupt_names:
        (source / name).write_bytes(b"")
    settings = [f"qc.second_labels={demo_directory.with_name('second')}", "scan.settle_seconds=0"]
    init_project(tmp_path / "project", source, settings=settings)
    run_stages(tmp_path / "project", last="qc")
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((tmp_path / "project" / paths.QC_REPORT / "index.html").as_uri())
    review_queue = read_json(tmp_path / "project" / paths.QC_SUMMARY)["agreement"]["worklist"]
    assert page.locator("figcaption .file").all_inner_texts() == [row["photo"] for row in review_queue] != []
    assert all(name in page.inner_text("body") for name in [*corrupt_names, "labeller disagreements"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
