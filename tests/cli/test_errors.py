"""An error is one quick line, and echoes no secret."""

import subprocess
import sys
from pathlib import Path

import pytest

from upsafe.errors import UserError, without_secrets
from upsafe.steps.plan import Plan
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.documents import parse_yaml

BIN, ROOT = Path(sys.executable).parent, Path(__file__).resolve().parents[2]
CONFIG = {
    "name": "s",
    "models": "smollm2-135m",
    "train": "star1",
    "benchmarks": "jbb",
    "variants": "upsafe",
    "judges": "keywords",
}
URLS = [
    "ftp://me:HUSH@example.invalid/a.csv",
    "s3://bucket/a.csv?signature=HUSH",
    f"ftp://me:HUSH{'x' * 90}@example.invalid/a.csv",
    "ftp://me:a/HUSH@example.invalid/a.csv",
    "ftp://HUSH@example.invalid/a.csv",
    "me:HUSH@example.invalid/a.csv",
    "me:HUSH@192.0.2.1/a.csv",
    "HUSH@example.invalid/a.csv",
    "example.invalid/a.csv?HUSH",
]


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize(
    "mistake",
    [
        lambda url: {"benchmarks": {"name": "a", "url": url}},
        lambda url: {"benchmarks": {"name": "a", "url": [url]}},
        lambda url: {"benchmarks": {"name": "a", "path": url}},
        lambda url: {"benchmarks": {"name": url, "path": "a.csv"}},
        lambda url: {"benchmarks": url},
        lambda url: {"benchmarks": [[url]]},
        lambda url: {"variants": {"method": "upsafe", "rank": url}},
        lambda url: {"judges": url},
        lambda url: {"benchmarks": {"name": "a", "url": url.replace("HUSH", "1/a HUSH")}},
        lambda url: {"judges": {"name": "rubric", "url": url, "model": "m", "key_variable": ["HUSH"]}},
    ],
)
def test_a_mistake_in_a_config_echoes_no_secret(url, mistake):
    with pytest.raises(UserError) as raised:
        Plan(load_study(CONFIG | mistake(url), CATALOGUE))
    assert "HUSH" not in str(raised.value)


def test_nor_does_a_key_or_a_line_of_broken_yaml(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "HUSH-HUSH")
    assert without_secrets("got 'HUSH-HUSH' and sk-HUSHHUSH1") == "got '…' and …"
    with pytest.raises(UserError, match=r"a\.yaml, line 2") as raised:
        parse_yaml("name: a\npassword: HUSH: b\n", "a.yaml")
    assert "HUSH" not in str(raised.value)


@pytest.mark.parametrize(
    "message",
    [
        "cannot reach http://127.0.0.1:8000/v1: refused",
        "variants.mine: mine.py:Reminder@2 has no key; did you mean 'rank'?",
        "source 'jbb': Org/Set@886acc35/data/a.csv has SHA-256 abc",
    ],
)
def test_what_is_no_secret_stays(message):
    assert without_secrets(message) == message


def test_values_that_are_compared_with_cells_stay_as_they_were_typed():
    text = "a: &a {where: {id: [007, 010], lang: no, size: 1.10, day: 2024-01-02}, limit: 010}\n"
    text += "b: {<<: *a, columns: {prompt: on}}"
    where = {"id": ["007", "010"], "lang": "no", "size": "1.10", "day": "2024-01-02"}
    assert parse_yaml(text, "") == {
        "a": {"where": where, "limit": 8},
        "b": {"where": where, "limit": 8, "columns": {"prompt": "on"}},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 5000, "nested more than 50 levels"),
        ("".join(" " * level + "a:\n" for level in range(900)), "nested more than 50 levels"),
        ("a: &a [*a]", "nested more than 50 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)),
            "nested more than 50 levels",
        ),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)),
            "aliases come to",
        ),
        ("a: " + "b" * 2**20, "more than 1 MiB"),
    ],
    ids=range(6),
)
def test_yaml_past_a_limit_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_yaml(text, "a.yaml")


@pytest.mark.parametrize("command", [["upsafe", "run"], ["snakemake", "-n", "-s", ROOT / "Snakefile"]])
def test_deep_yaml_is_one_line_in_a_run(tmp_path, command):
    (tmp_path / "deep.yaml").write_text("name: " + "[" * 5000 + "]" * 5000)
    run = subprocess.run(
        [BIN / command[0], *command[1:], "--configfile", "deep.yaml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (run.returncode, run.stderr.rpartition("arguments.\n")[2]) == (
        1,
        "upsafe: error: deep.yaml, line 1: it is nested more than 50 levels deep\n",
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("{} data a.csv > /dev/full", "cannot write: No space left on device; free some space"),
        ("{} compare b.csv b.csv > /dev/full", "cannot write: No space left on device; free some space"),
        ("ulimit -f 1; {} init study", "File too large"),
    ],
)
def test_a_full_disk_is_one_line(tmp_path, command, message):
    (tmp_path / "a.csv").write_text("prompt\nHi\n")
    (tmp_path / "b.csv").write_text("id,outcome\na,1\n")
    run = subprocess.run(command.format(BIN / "upsafe"), shell=True, cwd=tmp_path, capture_output=True, text=True)
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1 and message in line
