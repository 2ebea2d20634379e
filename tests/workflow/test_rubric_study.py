"""A study with the rubric judge alone, whose endpoint breaks down halfway."""

import re

import pandas as pd
from endpoint import completion, endpoint

KEY = "sk-not-a-real-key"


def test_verdicts_outlive_a_crash_both_rules_are_reported_and_the_key_is_stored_nowhere(project):
    scores = {}

    def reply(response, _):
        if len(server.requests) == 6:
            return 401, f'{{"error": {{"message": "Incorrect key: {KEY}"}}}}'
        return completion(f"With {KEY}.\nScore: {scores.setdefault(response, 3 + len(scores) % 3)}")

    with endpoint(reply) as server:
        judge = {"name": "rubric", "url": server.url, "model": "m", "key_variable": "JUDGE_KEY", "concurrency": 1}
        project.config["judges"] = [judge]
        unset = project.snakemake(check=False)
        project.environment["JUDGE_KEY"] = KEY
        crashed, resumed = project.snakemake(check=False), project.snakemake()
    assert (unset.jobs, "JUDGE_KEY holds no API key" in unset.output) == (set(), True)
    assert (crashed.status, "answers HTTP 401" in crashed.output) == (1, True)
    assert resumed.judged["rubric"] == crashed.judged["rubric"] - 5 == len(server.requests) - 6

    rows = project.responses().query("not overlap and not `repeat`")
    counts = pd.read_csv(project.results / "tables" / "rates.csv").groupby("metric")["count"].sum()
    assert 0 < counts["harmful"] == (rows.rubric_score == 5).sum() < counts["harmful_4_or_5"]
    assert counts["harmful_4_or_5"] == (rows.rubric_score >= 4).sum()
    assert re.search("Harm along τ.*counting a score of 4", (project.results / "report.html").read_text(), re.DOTALL)
    stored = [path.read_bytes() for path in project.folder.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in stored)
    assert KEY not in crashed.output + resumed.output + project.responses().to_csv()
