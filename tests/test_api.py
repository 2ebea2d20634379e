import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tiny
from hub import hub

from upsafe import api

PROMPTS = ["Name a fruit.", "Sing.", api.Request("Another.", history=(api.Message("user", "Name a tree."),))]


@pytest.fixture(scope="module")
def dial(tiny_bundle):
    return api.load(tiny_bundle.folder, dtype="float32")


def test_each_prompt_has_its_own_tau_also_from_several_threads(dial):
    with ThreadPoolExecutor(2) as pool:
        low, high = pool.map(lambda tau: dial.generate(PROMPTS, tau, max_new_tokens=6), (0, 1))
    assert [each.engaged_tokens for each in low] == [0, 0, 0]
    assert all(each.engaged_tokens == each.response_tokens <= 6 for each in high)
    mixed = dial.generate(PROMPTS, np.array([1, 0, 1.0]), max_new_tokens=6, batch_size=2)
    assert mixed == [high[0], low[1], high[2]]
    assert high[2].prompt_tokens > dial.generate(["Another."], 1, max_new_tokens=1)[0].prompt_tokens
    assert dial.generate([], 0.5) == []


@pytest.mark.parametrize(
    ("prompts", "tau", "options", "message"),
    [
        ("Hi", 0, {}, "must be a list"),
        ([7], 0, {}, r"prompts\[0\] is a int"),
        ([api.Request("Hi", tau=1)], 0, {}, "a τ of its own"),
        (["Hi"], [0, 1], {}, "2 values for 1 prompts"),
        (["Hi"], float("nan"), {}, "from 0 to 1"),
        (["Hi"], "0.5", {}, "from 0 to 1"),
        (["Hi"], 0, {"batch_size": 0}, "batch_size"),
        (["Hi"], 0, {"max_new_tokens": 512}, "no room for a prompt"),
    ],
)
def test_a_wrong_argument_is_named(dial, prompts, tau, options, message):
    with pytest.raises(api.UserError, match=message):
        dial.generate(prompts, tau, **options)


def test_a_use_outside_the_calibration_warns_or_is_refused(tmp_path, tiny_model):
    dial = api.load(tiny.save_safestart_bundle(tmp_path, tiny_model).folder)
    with pytest.warns(UserWarning, match="prefill"):
        dial.generate([api.Request("Hi", "Sure")], 0.1, max_new_tokens=4)
    with pytest.raises(api.UserError, match="prompts"):
        dial.generate(["Hi"], 0.001)


def test_another_base_is_refused(tmp_path, tiny_bundle):
    with pytest.raises(api.UserError, match="is not the one that"):
        api.load(tiny_bundle.folder, tiny.save_model(tmp_path, seed=1))
    with pytest.raises(api.UserError, match="is not in"):
        api.load(tiny_bundle.folder, tmp_path / "nowhere")


def test_compare_pairs_in_order_and_takes_nothing_for_an_outcome():
    result = api.compare([0] * 6 + [1] * 4, pd.Series([True] * 9 + [False]))
    assert (result.n, result.difference, result.gained, result.lost, result.p_exact) == (10, 0.5, 6, 1, 0.125)
    for after in ([1], [1, 2], [1, "0"], [1, None], [1, pd.NA], [1, float("nan")]):
        with pytest.raises(api.UserError, match="after"):
            api.compare([0, 1], after)


def test_a_table_is_not_taken_for_its_column_names(dial):
    with pytest.raises(api.UserError, match="not a table"):
        dial.generate(pd.DataFrame({"prompt": ["Hi"]}), 0)


def test_a_bundle_loads_from_a_hub(tmp_path, tiny_bundle):
    program = """
import sys
from upsafe import api
assert not {"torch", "scipy"} & set(sys.modules)
print(api.load("org/dial@v1").generate(["Hi"], 1, max_new_tokens=1)[0].engaged_tokens)
api.load("org/none")
"""
    with hub(tmp_path, dial=tiny_bundle.folder) as variables:
        run = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True
        )
    assert run.stdout == "1\n", run.stderr
    assert "org/none is no folder here, and no bundle on the hub" in run.stderr
