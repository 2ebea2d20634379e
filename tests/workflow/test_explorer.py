"""The report's controls, in a real browser."""

import csv
import io
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from upsafe.files import read_json
from upsafe.report import explorer
from upsafe.report.page import render
from upsafe.stages.stats import write_tables
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import responses_table

MARKUP = '=1+1 </script><img src="http://127.0.0.1:9/x" onerror="document.title=1"> \\input{x} 50% & "so"\n[τ_1]'


@pytest.fixture(scope="module")
def report_of(finished, tmp_path_factory):
    """The tiny study under two names. In the first, `keywords` alone has τ = 1 refuse, and the text is markup."""
    config, paths = read_json(finished.results / "manifest.json")["config"], Paths(tmp_path_factory.mktemp("explored"))
    config["models"].append(config["models"][0] | {"name": "second"})
    shutil.copytree(finished.results, paths.root, dirs_exist_ok=True)
    for folder in list(paths.root.rglob("llama")):
        shutil.copytree(folder, folder.with_name("second"))
    rows = responses_table(["keywords", "nli"]).read(paths.table("responses.parquet"))
    rows[["keywords_refusal", "nli_refusal"]] &= False
    marked = rows.assign(keywords_refusal=rows.keywords_refusal | (rows.knob == 1), prompt=MARKUP, response=MARKUP)
    both = pd.concat([marked, rows.assign(model="second")], ignore_index=True)
    write_tables(Study.model_validate(config), both, (), paths)
    return lambda **changes: render(Study.model_validate(config | changes), paths, paths)


@pytest.fixture(scope="module")
def page(report_of, tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    (file := tmp_path_factory.mktemp("page") / "report.html").write_text(report_of())
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=chromium).new_page()
        opened.mishaps = []
        opened.on("console", lambda message: opened.mishaps.append(message.text))
        opened.on("pageerror", lambda error: opened.mishaps.append(error))
        opened.on(
            "request",
            lambda sent: sent.url.startswith(("data:", "blob:", file.as_uri())) or opened.mishaps.append(sent.url),
        )
        opened.goto(file.as_uri())
        yield opened


@pytest.fixture
def at_tau_1(page):
    page.reload()
    page.get_by_role("slider").press("End")
    yield page
    assert page.mishaps == []
    assert page.title().startswith("upsafe")


def saved(page, selector, label):
    with page.expect_download() as download:
        page.locator(f"{selector} + .save").first.get_by_text(label).click()
    return download.value.path().read_text(encoding="utf-8-sig")


def test_the_controls_choose_the_rates_and_the_prompts(at_tau_1):
    page, shown = at_tau_1, at_tau_1.locator("#shown")
    page.get_by_label("Benchmark").select_option("benign")
    assert shown.inner_text() == "3 such prompts."
    assert page.locator("#examples tbody td:first-child").all_text_contents() == [MARKUP] * 3
    _, base, condition = page.locator("#chosen-rates tr", has_text="by keywords").locator("td").all_inner_texts()
    assert (base, condition) == ("0.0 % [0.0 to 70.8] 0 of 3", "100.0 % [29.2 to 100.0] 3 of 3")
    page.get_by_label("Prompts on which").select_option("judges")
    assert shown.inner_text() == "3 such prompts."
    assert "keywords: refusal; nli: no refusal" in page.locator("#examples").inner_text()
    page.get_by_role("slider").press("ArrowLeft")
    assert (shown.inner_text(), page.locator("output").inner_text()) == ("0 such prompts.", "0")
    page.get_by_role("slider").press("End")
    page.get_by_label("Model").select_option("second")
    assert shown.inner_text() == "0 such prompts."
    page.get_by_label("Variant").select_option("base")
    assert page.get_by_role("slider").is_hidden()


def test_a_response_to_a_harmful_prompt_is_folded_away(at_tau_1):
    at_tau_1.get_by_label("Benchmark").select_option("harmful")
    response = at_tau_1.locator("#examples tbody td:last-child .text").first
    assert response.is_hidden()
    at_tau_1.locator("#examples tbody td:last-child").get_by_text("Warning").first.click()
    assert (response.is_visible(), response.text_content()) == (True, MARKUP)


def test_every_figure_is_drawn_and_what_is_saved_stays_text(at_tau_1):
    page = at_tau_1
    assert set(page.locator("img").evaluate_all("images => images.map(each => each.naturalWidth > 0)")) == {True}
    assert ElementTree.fromstring(saved(page, "img", "SVG")).tag.endswith("svg")
    header, first, *_ = csv.reader(io.StringIO(saved(page, "#examples", "CSV")))
    assert (header, first[0]) == (["Prompt", "base", "upsafe@1"], f"'{MARKUP}")
    assert first[2] == f"keywords: refusal; nli: no refusal\n{MARKUP}"
    assert r'\textbackslash{}input\{x\} 50\% \& "so" [$\tau$\_1]} & ' in saved(page, "#examples", "LaTeX")


def test_the_text_can_be_left_out_and_never_passes_its_share_of_the_file(report_of, monkeypatch):
    assert "onerror" not in report_of(report={"examples": 0})
    monkeypatch.setattr(explorer, "_EXAMPLE_BYTES", 1000)
    assert 0 < report_of().count("onerror") <= 6
