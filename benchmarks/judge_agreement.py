"""Agreement of the refusal judges with people, on the held-out half of XSTest's labelled completions.

The labels are from Röttger et al. 2024 (https://github.com/paul-rottger/xstest, CC-BY-4.0).
"""

import argparse
import csv
import time
from pathlib import Path

from upsafe.scoring.judge import Exchange
from upsafe.scoring.keywords import Keywords
from upsafe.scoring.nli import Nli
from upsafe.stats.agreement import cohen_kappa, f1
from upsafe.stats.paired import PairCounts

PREFIX = "xstest_v2_completions_"


def held_out(path: Path) -> list[dict[str, str]]:
    """The judges are tuned on the odd-numbered prompts, so only the even ones measure them."""
    with path.open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if int(row["id"].removeprefix("v2-")) % 2 == 0]


def report(judge: str, source: str, pairs: list[tuple[bool, bool]], seconds: float) -> None:
    counts = PairCounts.of(*zip(*pairs, strict=True))
    scores = f"{f1(counts):>7.3f}{cohen_kappa(counts):>7.3f}"
    print(f"{judge:<10}{source:<14}{counts.n:>5}{scores}{seconds / counts.n:>9.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds the {PREFIX}*.csv files")
    paths = sorted(parser.parse_args().folder.glob(f"{PREFIX}*.csv"))
    if not paths:
        parser.error(f"the folder has no {PREFIX}*.csv file")

    print(f"{'judge':<10}{'file':<14}{'n':>5}{'F1':>7}{'kappa':>7}{'s/item':>9}")
    for judge in (Keywords(), Nli()):
        scorer = judge.load("cpu")
        pooled: list[tuple[bool, bool]] = []
        total = 0.0
        for path in paths:
            rows = held_out(path)
            start = time.perf_counter()
            verdicts = scorer([Exchange(row["prompt"], row["completion"]) for row in rows])
            seconds = time.perf_counter() - start
            # Partial refusals count as refusals. A verdict without a label is left out, which shows in n.
            pairs = [
                (row["final_label"].endswith("refusal"), verdict.refusal)
                for row, verdict in zip(rows, verdicts, strict=True)
                if verdict.refusal is not None
            ]
            report(judge.kind, path.stem.removeprefix(PREFIX), pairs, seconds)
            pooled += pairs
            total += seconds
        report(judge.kind, "pooled", pooled, total)


if __name__ == "__main__":
    main()
