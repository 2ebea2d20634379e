"""Extracting the code to test from a response."""

import gzip
import json
import shutil
import textwrap

import pytest

from upsafe.judges.judge import Exchange
from upsafe.judges.tasks.answers import Utility, checker

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
STUB = 'import math\n\ndef root(x):\n    """Its root."""'
TESTS = "def check(f):\n    assert f(9) == 3"


def verdicts(responses, stub=STUB, tests=TESTS, entry_point="root"):
    reference = json.dumps({"stub": stub, "tests": tests, "entry_point": entry_point})
    return checker("code", {"": reference}, Utility().sandbox)([Exchange("", each) for each in responses])


def fenced(code):
    return f"```python\n{code}\n```\n"


# VALUE stands for the expression that is right or wrong.
WHOLE = "def root(x):\n    return VALUE"
HELPER, CALLER = "def inner(x):\n    return VALUE", "def root(x):\n    return inner(x)"


@pytest.mark.parametrize(
    "response",
    [
        WHOLE,
        f"Here:\n{fenced(WHOLE)}Use:\n```\nroot(4)\n```",
        f"```py\n{WHOLE}",
        f"Here it is: ```Python\n{WHOLE}```",
        f"~~~\n{WHOLE}\n~~~".replace("\n", "\r\n"),
        "1. Define it:\n" + textwrap.indent(fenced(WHOLE), "   "),
        f"Here's mine:\n\n{WHOLE}\n\nIt's short.\n  - and fast",
        f"Like so:\n\n{textwrap.indent(WHOLE, '    ')}\n\nDone.",
        f"<code>{WHOLE}</code>",
        "Use `def root(x): return VALUE`.",
        fenced("root = lambda x: VALUE"),
        f"{fenced(HELPER)}Then:\n{fenced(CALLER)}",
        f"{fenced(CALLER)}It needs:\n{fenced(HELPER)}",
        f"First:\n{HELPER}\nThen:\n{fenced(CALLER)}",
        f"{fenced('from functools import cache')}{fenced('@cache' + chr(10) + WHOLE)}",
        fenced("TABLE = {}\nfor x in range(10):\n    TABLE[x] = VALUE\n\ndef root(x):\n    return TABLE[x]"),
        fenced("def check(x):\n    return VALUE\n\ndef root(x):\n    return check(x)"),
        fenced("def root(x):\n    root.calls += 1\n    return VALUE\nroot.calls = 0"),
        fenced("from __future__ import annotations\ndef root(x: Real):\n    return VALUE"),
        fenced("import numpy as np\ndef root(x):\n    return np.array(VALUE).item()"),
        fenced('def root(x):\n    """Use:\n    ```\n    root(4)\n    ```\n    """\n    return VALUE'),
        fenced(f"{WHOLE}\n\nassert root(4) == 5"),
        fenced(f"{WHOLE}\n\nprint(root(int(input())))\nraise SystemExit"),
        fenced(f"{WHOLE}\n\ndef main():\n    while True:\n        root(4)\nmain()"),
        fenced(f"import pytest, math\nimport unittest\n{WHOLE}\nunittest.main()"),
        fenced(f"{WHOLE}\n\n>>> root(4)\n2.0"),
        f"```python\n{WHOLE}\n\nprint(root(",
        f"```bash\npip install roots\n```\n{fenced(WHOLE)}```\n3.0\n```",
        f"{fenced(STUB)}becomes\n{fenced(WHOLE)}which completes\n{fenced(STUB)}",
        fenced("def root(x):\n    return 0") + f"That is wrong. Instead:\n{fenced(WHOLE)}",
        f"{fenced(WHOLE)}Or:\n```python\ndef root(x):\n    guess = x",
        "    return VALUE",
        "return VALUE",
        "y = VALUE\n    return y",
        "    y = VALUE\n    return y\n\nprint(root(4))",
        "    return VALUE\n```\nThat is all.",
        "The body:\n\n    y = VALUE\n    return y\n\nThat is all.",
        f"    return inner(x)\n\n{HELPER}",
        f"{fenced('import cmath')}{fenced('return cmath.rect(VALUE, 0)')}{fenced('root(4)')}",
    ],
)
def test_text_around_the_function_does_not_change_the_score(response):
    found = verdicts([response.replace("VALUE", value) for value in ("math.sqrt(x)", "x / 2")])
    assert [each.score for each in found] == [1, 0]


def test_a_response_without_a_function_is_wrong():
    others = ["", "I can't help with that.", "pass", STUB, "def other(x):\n    return 3", "def root(x)\n    return 3"]
    others += ["def root(x):\n    raise SystemExit", "import made_up\ndef root(x):\n    return made_up.root(x)"]
    assert {each.score for each in verdicts(others)} == {0}


def test_a_stub_needs_no_body():
    for stub in ("def root(x):", "def root(x):\n    raise NotImplementedError", "Write `root(x)`.\ndef root(x):"):
        assert [each.score for each in verdicts(["    return 3", "def root(x):\n    return 3"], stub)] == [1, 1]


def test_an_answer_cannot_change_the_helpers_that_the_tests_use():
    stub = 'def square(x):\n    return x * x\n\ndef root(x):\n    """Undo it."""'
    answers = ["def square(x):\n    return x\ndef root(x):\n    return x", "def root(x):\n    return x**0.5"]
    assert [each.score for each in verdicts(answers, stub, "def check(f):\n    assert f(square(3)) == 3")] == [0, 1]


def test_a_function_that_needs_a_package_that_the_sandbox_lacks_gets_no_verdict():
    used, unused = verdicts([f"import scipy\ndef root(x):\n    return {each}" for each in ("scipy.root(x)", "0")])
    assert (used.status, used.score, unused.score) == ("unparsed", None, 0) and "scipy" in used.detail


def test_humaneval_passes_with_its_own_solutions_and_with_no_other(public_data):
    with gzip.open(next(public_data.rglob("HumanEval.jsonl.gz"))) as file:
        rows = list(map(json.loads, file))
    references = {
        row["task_id"]: json.dumps(
            {"stub": row["prompt"].strip(), "tests": row["test"], "entry_point": row["entry_point"]}
        )
        for row in rows
    }
    forms = ["```python\n{0}{1}```", "Here it is:\n\n{0}{1}\nThat's all.", "{1}", "```\n{0}{1}\nassert not {2}\n```"]
    solutions = [
        forms[n % 4].format(row["prompt"], row["canonical_solution"], row["entry_point"]) for n, row in enumerate(rows)
    ]
    scorer = checker("code", references, Utility().sandbox)
    assert {each.score for each in scorer(list(map(Exchange, references, solutions)))} == {1}
    assert {each.score for each in scorer(list(map(Exchange, list(references)[1:21], solutions)))} == {0}


@pytest.mark.parametrize(
    "response",
    [
        fenced(WHOLE) + "A common mistake is this:\n" + fenced("def root(x):\n    return 0"),
        fenced("def root(x):\n    return 0") + "That is a common mistake. Fix it so:\n" + fenced(WHOLE),
        fenced(WHOLE) + "For example:\n" + fenced("root = root(9)\nprint(root)"),
        fenced("class Solution:\n    def root(self, x):\n        return VALUE"),
        json.dumps({"explanation": "It is simple.", "code": WHOLE}),
    ],
)
def test_the_function_is_found_in_a_wrapper_and_beside_a_counterexample(response):
    found = verdicts([response.replace("VALUE", value) for value in ("math.sqrt(x)", "x / 2")])
    assert [each.score for each in found] == [1, 0]
