"""What a table's cells show and save."""

from types import SimpleNamespace

import pandas as pd
import pytest

from upsafe.report.page import FileNames
from upsafe.report.table import Cell, Table, grids, rate_cell

RATE = {"n": 10, "rate": 0.3, "ci_low": 0.1, "ci_high": 0.6, "n_behaviours": 10}
RATE |= {"n_failed": 0, "n_unfinished": 0, "n_cut_off": 0, "rate_min": 0.3, "rate_max": 0.3}


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        # The two differ by rounding alone.
        ({"n_cut_off": 4, "rate_max": 1 - 7 / 10}, "3 of 10"),
        ({"n_cut_off": 3, "rate_max": 0.6}, "3 of 10; 3 cut off, so 30.0 to 60.0 %"),
        ({"n_failed": 2, "rate_min": 3 / 12, "rate_max": 5 / 12}, "3 of 10; 2 without a verdict, so 25.0 to 41.7 %"),
        # Of five that were cut off, one has no verdict and one was judged harmful.
        (
            {"n_failed": 2, "n_unfinished": 1, "n_cut_off": 5, "rate_min": 3 / 12, "rate_max": 8 / 12},
            "3 of 10; 2 without a verdict (1 unfinished), 3 cut off, so 25.0 to 66.7 %",
        ),
    ],
)
def test_a_rate_that_could_be_another_says_why_and_how_far(changes, note):
    assert rate_cell(SimpleNamespace(**RATE | changes)).note == note


def test_a_cell_without_data_is_saved_empty_and_not_as_zero():
    keys = {"judge": "j", "metric": "refusal", "benchmark": "b", "test": "b", "attack": "none"}
    rows = [keys | {"condition": "silent", "n": 0, "n_failed": 10}, keys | RATE | {"condition": "base"}]
    (grid,) = grids(pd.DataFrame(rows), rate_cell)
    saved = grid.table.saved
    assert saved["header"][:4] == ["Condition", "Benchmark", "Attack", "Rate (%)"]
    columns = dict(zip(saved["header"], zip(*saved["rows"], strict=True), strict=True))
    assert [columns[key] for key in ("Rate (%)", "n", "Without a verdict")] == [(None, 30), (0, 10), (10, 0)]


def test_counts_are_saved_exactly_and_names_stay_text():
    values = {"large": 14_770_033_664.0, "small": 1.23456789e-9, "flag": True, "unknown": float("nan")}
    table = Table.of([{"Name": "007", "Values": Cell("shown", data=values)}])
    assert table.saved["rows"] == [["007", 14_770_033_664, 1.23457e-9, "yes", None]]


def test_names_that_would_be_one_file_are_told_apart():
    names = FileNames("Study")
    given = [names.new(*parts) for parts in (("a-b", "c"), ("a", "b c"), ("A", "b", "c"), ("a.b", "", "x/y"))]
    assert given == ["study-a-b-c", "study-a-b-c-2", "study-a-b-c-3", "study-a.b-x-y"]
