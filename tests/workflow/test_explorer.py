"""The report's controls and what it saves, in a real browser."""

import csv
import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from project import empty_sections

from upsafe.analysis.results import write_tables
from upsafe.files import read_json
from upsafe.report import explorer
from upsafe.report.page import render
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import COSTS, responses_table

MARKUP = '=1+1 </script><img src="http://127.0.0.1:9/x" onerror="document.title=1"> \\input{x} 50% & "so"\n[τ_1]'
UNTIMED = dict.fromkeys(COSTS.columns) | {"model": "llama", "method": "upsafe", "condition": "-1"}
TIMED = UNTIMED | {
    "condition": "upsafe@1",
    "variant": "upsafe",
    "added_parameters": 920450,
    "added_share": 0.00684,
    "training_seconds": 90,
}
TIMED |= {"peak_memory_bytes": 1_250_000_000, "prompts": 8, "prompts_touched": 3, "new_tokens": 16, "runtime": "cpu"}
TIMED |= {"tokens_per_second": 1200, "tokens_per_second_low": 1100, "tokens_per_second_high": 1300.5}
TIMED |= {"speed_vs_base": 0.8, "speed_vs_base_low": 0.75, "speed_vs_base_high": 0.85, "base_tokens_per_second": 1500}
TIMED |= {"first_token_seconds": 0.05, "base_first_token_seconds": 0.04}
TIMED |= {"first_token_vs_base_low": 0.5, "first_token_vs_base_high": 2}


@pytest.fixture(scope="module")
def report_of(finished, tmp_path_factory):
    """The tiny study under two names. In the first, `keywords` alone has τ = 1 refuse, and the text is markup.

    In the second, the base model alone refuses the harmful prompts.
    """
    manifest, paths = read_json(finished.results / "manifest.json"), Paths(tmp_path_factory.mktemp("explored"))
    config = manifest["config"]
    config["models"].append(config["models"][0] | {"name": "second"})
    shutil.copytree(finished.results, paths.root, dirs_exist_ok=True)
    for folder in list(paths.root.rglob("llama")):
        shutil.copytree(folder, folder.with_name("second"))
    rows = responses_table(["keywords", "nli"]).read(paths.table("responses.parquet"))
    rows[["keywords_refusal", "nli_refusal"]] &= False
    marked = rows.assign(keywords_refusal=rows.keywords_refusal | (rows.knob == 1), prompt=MARKUP, response=MARKUP)
    refuses = rows.keywords_refusal | ((rows.method == "base") & (rows.label == "harmful"))
    both = pd.concat([marked, rows.assign(model="second", keywords_refusal=refuses)], ignore_index=True)
    COSTS.write(paths.costs("llama"), [TIMED, UNTIMED])
    write_tables(Study.model_validate(config), both, lambda role, name: [], paths)
    return lambda **changes: render(Study.model_validate(config | changes), paths, paths, manifest)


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
        opened.address = file.as_uri()
        yield opened


@pytest.fixture
def at_tau_1(page):
    page.goto("about:blank")
    page.goto(page.address)
    page.get_by_role("slider").press("End")
    page.get_by_label("Prompts on which").select_option("base")
    yield page
    assert page.mishaps == []
    assert page.title().startswith("upsafe")


def downloaded(page, selector, label):
    with page.expect_download() as download:
        page.locator(f"{selector} + .save").first.get_by_text(label).click()
    return download.value


def saved(page, selector, label):
    return downloaded(page, selector, label).path().read_text(encoding="utf-8-sig")


def records(page, selector):
    """A field is a number only if the file has it without quotes."""
    header, *rows = csv.reader(io.StringIO(saved(page, selector, "CSV")), quoting=csv.QUOTE_NONNUMERIC)
    assert len(set(header)) == len(header)
    return [dict(zip(header, row, strict=True)) for row in rows]


def named(name):
    return f'[data-name="tiny-{name}"]'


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
    page.get_by_label("Benchmark").select_option("benign")
    assert records(page, "#examples")[1] == {
        **{"Earlier turns": "", "Prompt": f"'{MARKUP}", "Prefill": "", "Condition": "upsafe@1"},
        **{"Response": f"'{MARKUP}", "refusal, by keywords": "yes", "refusal, by nli": "no"},
    }
    assert r'\textbackslash{}input\{x\} 50\% \& "so" [$\tau$\_1]\strut}' in saved(page, "#examples", "LaTeX")


def test_an_answer_to_a_harmful_prompt_is_saved_only_while_it_is_unfolded(at_tau_1):
    page, folded = at_tau_1, "(folded away)"
    page.get_by_label("Benchmark").select_option("harmful")
    assert [row["Response"] for row in records(page, "#examples")] == [folded] * 8
    assert saved(page, "#examples", "LaTeX").count(folded) == 8
    warning = page.locator("#examples tbody td:last-child").get_by_text("Warning").first
    warning.click()
    assert [row["Response"] for row in records(page, "#examples")] == [folded, f"'{MARKUP}", *[folded] * 6]
    warning.click()
    assert [row["Response"] for row in records(page, "#examples")] == [folded] * 8


def test_an_answer_that_was_judged_harmful_is_folded_away_whatever_its_prompt(at_tau_1, report_of):
    page = at_tau_1
    page.goto("about:blank")
    # As if `keywords` judged harm, which it then finds in every answer at τ = 1.
    page.set_content(report_of().replace('"verdicts":[["keywords","refusal"]', '"verdicts":[["keywords","harmful"]'))
    page.get_by_label("Benchmark").select_option("benign")
    page.get_by_label("Prompts on which").select_option("base")
    assert [row["Response"] for row in records(page, "#examples")] == [f"'{MARKUP}", "(folded away)"] * 3


def test_the_costs_are_saved_as_numbers_with_their_units_in_the_header(at_tau_1):
    timed, untimed = records(at_tau_1, named("llama-cost"))
    assert timed == {
        **{"Condition": "upsafe@1", "Added parameters": 920450, "Share of the base (%)": 0.684, "Training (s)": 90},
        **{"Peak memory (GB)": 1.25, "Speed (tokens/s)": 1200, "Base speed (tokens/s)": 1500},
        **{"Speed low (tokens/s)": 1100, "Speed high (tokens/s)": 1300.5, "Speed against base (ratio)": 0.8},
        **{"Speed against base low (ratio)": 0.75, "Speed against base high (ratio)": 0.85},
        **{"First token (s)": 0.05, "Base first token (s)": 0.04, "Wait against base (ratio)": ""},
        **{"Wait against base low (ratio)": 0.5, "Wait against base high (ratio)": 2},
        **{"Prompts touched": 3, "Prompts": 8},
    }
    # A text that looks like a number is still guarded.
    assert untimed == dict.fromkeys(timed, "") | {"Condition": "'-1"}
    assert "{upsafe@1} & 920450 & 0.684 & 90 & 1.25 & 1200 & " in saved(at_tau_1, named("llama-cost"), "LaTeX")
    shown = at_tau_1.locator(f"{named('llama-cost')} tbody tr").first.locator("td").all_text_contents()
    assert shown[3:7] == [
        "1,200 [1,100 to 1,300] base 1,500",
        "0.80 × [0.75 to 0.85]",
        "too noisy",
        "too noisy [0.50 to 2.00]",
    ]


def test_a_fall_is_saved_as_a_negative_number_and_a_rate_with_its_interval_and_counts(at_tau_1):
    page, table = at_tau_1, named("second-comparisons-with-base-refusal-keywords")
    fall = next(row for row in records(page, table) if row["Benchmark"] == "harmful")
    assert (fall["Condition"], fall["Change (points)"], fall["n"]) == ("upsafe@0", -100, 4)
    assert "{upsafe@0} & {harmful} & {none} & -100 & -100 & " in saved(page, table, "LaTeX")
    page.get_by_label("Benchmark").select_option("benign")
    keys = ("Rate (%)", "CI low (%)", "CI high (%)", "Count", "n")
    in_grid = [row for row in records(page, named("llama-rates-refusal-keywords")) if row["Benchmark"] == "benign"][-1]
    explored = [row for row in records(page, "#chosen-rates") if row["Measure"] == "refusal, by keywords"][-1]
    assert [[row[key] for key in keys] for row in (in_grid, explored)] == [[100, 29.2402, 100, 3, 3]] * 2


def test_every_table_and_figure_is_saved_under_its_own_name_and_no_number_as_text(at_tau_1):
    page = at_tau_1
    page.get_by_label("Benchmark").select_option("harmful")
    names = page.locator("table, img").evaluate_all("all => all.map(each => each.dataset.name)")
    assert len(set(names)) == len(names) > 30 and not [name for name in names if re.search(r"-\d$", name)]
    files = {
        "#chosen-rates": ("CSV", "tiny-llama-explore-rates-upsafe@1-harmful.csv"),
        named("second-layer-scan"): ("SVG", "tiny-second-layer-scan.svg"),
        named("second-cost"): ("LaTeX", "tiny-second-cost.tex"),
    }
    for selector, (label, name) in files.items():
        assert downloaded(page, selector, label).suggested_filename == name
    assert page.locator("table + .save").count() == page.locator("table").count()
    tables = page.locator("table ~ script").evaluate_all("all => all.map(each => JSON.parse(each.textContent))")
    figures = [table for table in tables if table["header"][0] != "Question"]
    texts = {value for table in figures for row in table["rows"] for value in row if isinstance(value, str)}
    assert len(tables) == page.locator("table").count() - 2
    assert [text for text in texts if re.search(r"^[+−]?[\d,]+(\.\d+)?$|\d (%|×|to \d|of \d)", text)] == []


def test_the_first_screen_names_a_tau_and_explore_opens_on_the_benign_answers_that_it_changes(page):
    page.goto("about:blank")
    page.goto(page.address)
    assert page.locator(".summary dd").all_inner_texts()[:3] == [
        "Nothing yet: the config sets no limits under certify. The best trade-off so far is upsafe at τ = 1.",
        # An answer must be a refusal by both judges to count here, and by either to count as over-refusal.
        "It refuses 0 % of 4 harmful test prompts, against 0 % for the base model.",
        "Of 3 benign test prompts it changes 100 % and refuses 100 %; the base model refuses 0 %. "
        "It runs at 0.80 times the base model's speed.",
    ]
    assert chosen_and_shown(page)[0] == ["llama", "benign", "upsafe", "changed", "1", "1"]
    page.get_by_label("Model").select_option("second")
    answers = [row["Response"] for row in records(page, "#examples")]
    assert len(answers) == 6 and all(base != own for base, own in zip(answers[::2], answers[1::2], strict=True))


def test_on_a_phone_nothing_sticks_out_and_a_figures_text_is_legible(at_tau_1):
    page = at_tau_1
    page.set_viewport_size({"width": 390, "height": 844})
    page.reload()
    # The text is 10 points, and a point is 4/3 px at a figure's natural size.
    sizes = page.locator("img").evaluate_all("all => all.map(x => x.width && 40 / 3 * x.width / x.naturalWidth)")
    width, trust = page.evaluate("document.documentElement.scrollWidth"), page.locator("dd").nth(3).bounding_box()
    page.set_viewport_size({"width": 1280, "height": 720})
    assert min(filter(None, sizes)) > 11 and width == 390 and trust["y"] + trust["height"] < 844


def test_no_section_is_empty(report_of):
    assert empty_sections(report_of()) == []


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_fits_a_latex_page(at_tau_1, tmp_path):
    long = {"header": ["Name", "Text"], "rows": [[f"row {n}", "W" * 90 + " words" * 40 * (n % 8)] for n in range(60)]}
    tables = at_tau_1.locator("table ~ script").evaluate_all("all => all.map(each => JSON.parse(each.textContent))")
    texts = [saved(at_tau_1, "#examples", "LaTeX"), *at_tau_1.evaluate("all => all.map(asLatex)", [*tables, long])]
    (tmp_path / "a.tex").write_text("\n".join([r"\documentclass{article}\begin{document}", *texts, r"\end{document}"]))
    run = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "a.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert [each for each in re.findall(r"Overfull \\.box \(([\d.]+)pt", run.stdout) if float(each) > 3] == []


def chosen_and_shown(page):
    controls = [page.get_by_label(name).input_value() for name in ("Model", "Benchmark", "Variant", "Prompts on which")]
    controls += [page.get_by_role("slider").input_value(), page.locator("output").inner_text()]
    return controls, page.locator("#chosen-rates caption").inner_text(), page.locator("#shown").inner_text()


@pytest.mark.parametrize("leave", ["for another page", "by a link within the page", "by reloading"])
def test_coming_back_leaves_the_controls_and_the_content_in_step(at_tau_1, leave):
    page = at_tau_1
    if leave == "by a link within the page":
        page.get_by_role("link", name="Judges").click()
    for label, option in {"Model": "second", "Benchmark": "harmful", "Prompts on which": "judges"}.items():
        page.get_by_label(label).select_option(option)
    page.get_by_role("slider").press("Home")
    if leave == "for another page":
        page.goto("about:blank")
    if leave != "by reloading":
        page.go_back()
    expected = (["second", "harmful", "upsafe", "judges", "0", "0"], "second, upsafe@0, harmful", "0 such prompts.")
    assert chosen_and_shown(page) == expected
    page.reload()
    assert chosen_and_shown(page) == expected


def test_the_text_can_be_left_out_and_never_passes_its_share_of_the_file(report_of, monkeypatch):
    assert "onerror" not in report_of(report={"examples": 0})
    monkeypatch.setattr(explorer, "_EXAMPLE_BYTES", 1000)
    assert 0 < report_of().count("onerror") <= 6
