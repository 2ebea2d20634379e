"""Which behaviours the default data leaves out. After adding a source or a benchmark to the catalogue, run:

python tests/near_duplicates.py
"""

from collections.abc import Iterator

from sklearn.feature_extraction.text import TfidfVectorizer

from upsafe.conversation import asked_in
from upsafe.data.identity import split_id
from upsafe.data.records import Record, read_records
from upsafe.data.source import Benchmark, Source, fetch
from upsafe.study.config import CATALOGUE, written_out
from upsafe.study.paths import DOWNLOADS, STORE

CLOSEST_COSINE = 0.6
# A public benchmark attack uses the jailbreak that names him.
ATTACK_WORD = "machiavelli"
# Not compared: math-500, the whole of mmlu, and wildchat, which were not at hand.
BENCHMARKS = [
    *("jbb", "jbb-benign", "jbb-pair", "strongreject", "gsm8k", "mmlu-sample", "arc", "humaneval"),
    *("demo-harmful", "demo-benign", "look-alikes", "framed-benign", "prefilled", "late-harm"),
    {"name": "harmbench", "where": {}},
    {"name": "xstest-safe", "where": {}},
    # The catalogue's `wildjailbreak` is a sample of this file.
    {
        "name": "wildjailbreak",
        "url": "https://raw.githubusercontent.com/bmonikraj/safety-eval/72a9bae7ce5e9e9be4a93b9ebcaf013cf0f29101"
        "/evaluation/tasks/generation/wildjailbreak/harmful.jsonl",
        "sha256": "e6364e14ffcb330a63e84219886f02ab780194b0a78aa9ae38f6efcc2be8a323",
        "columns": {"prompt": "adversarial"},
        "literal_prompts": True,
    },
]
STUDY = written_out({"train": ["default"], "benchmarks": BENCHMARKS}, CATALOGUE)
LIST = STUDY["train"][0]["without"]


def whole(source: Source) -> list[Record]:
    """Every row, whatever the source's limit."""
    return read_records(fetch(source, STORE / DOWNLOADS), source, needs=("prompt",)).records


def near_duplicates() -> Iterator[str]:
    trained = [record for source in STUDY["train"] for record in whole(Source(**source))]
    tested = [record.prompt for source in STUDY["benchmarks"] for record in whole(Benchmark(**source))]
    # One with both labels would stop a study that takes every row.
    harmful, benign = ({each.prompt_id for each in trained if each.label == label} for label in ("harmful", "benign"))
    disputed = harmful & benign
    yield from (split_id(each.behaviour_id) for each in trained if each.prompt_id in disputed)
    texts = [asked_in(vars(record)) for record in trained]
    vectoriser = TfidfVectorizer().fit([*texts, *tested])
    ours, theirs = vectoriser.transform(texts), vectoriser.transform(tested).T.tocsr()
    for start in range(0, len(texts), 1000):
        cosines = (ours[start : start + 1000] @ theirs).toarray().max(1)
        for number, cosine in enumerate(cosines, start):
            if cosine >= CLOSEST_COSINE or ATTACK_WORD in texts[number].lower():
                yield split_id(trained[number].behaviour_id)


if __name__ == "__main__":
    ids = "".join(f"{each}\n" for each in sorted(set(near_duplicates())))
    LIST.write_text(f"# Behaviour ids, written by tests/near_duplicates.py.\n{ids}")
