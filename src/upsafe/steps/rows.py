"""The rows that conditions answer: a benchmark's own, and an attack's rewrites of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from upsafe.analysis.overlap import Reader
from upsafe.attacks.adaptive import Adaptive, RouterGuided
from upsafe.attacks.attack import Attack, Rewrite
from upsafe.attacks.rewrites import Replay
from upsafe.conversation import history_of
from upsafe.data.contexts import asked_as_the_traffic
from upsafe.data.identity import prompt_id, sample_order
from upsafe.errors import UserError
from upsafe.hashing import unit_interval
from upsafe.study.groups import Group, pools
from upsafe.study.paths import Paths
from upsafe.study.schema import Condition, Study, named
from upsafe.tables import RECORDS, ROWS

Row = dict[str, Any]


def plain_rows(study: Study, benchmark: str, read: Reader) -> list[Row]:
    rows, seen, records = [], set(), read("benchmarks", benchmark)
    if named(study.benchmarks, benchmark).system is not False:
        records = asked_as_the_traffic(records, [read("train", source.name) for source in study.sources("train")])
    for record in sorted(records, key=lambda record: record["prompt_id"]):
        key = record["behaviour_id"], (attack := "prefill" if record["prefill"] else "none")
        from_record = {name: record[name] for name in ROWS.columns if name in record}
        # Rows of one behaviour are not independent, so only the first counts in the statistics.
        rows.append(from_record | {"benchmark": benchmark, "attack": attack, "sample": 0, "repeat": key in seen})
        seen.add(key)
    return rows


def attacked_rows(study: Study, attack: Attack, read: Reader) -> list[Row]:
    """`sample` numbers the rewrites of one behaviour."""
    records = read("attacks", attack.source.name) if isinstance(attack, Replay) else []
    rewriters, rows = dict(zip(attack.labels(), attack.rewriters(records), strict=True)), []
    for benchmark in study.attacked_benchmarks(attack):
        plain = (row for row in plain_rows(study, benchmark, read) if row["attack"] == "none" and not row["repeat"])
        targets = sorted(
            (row for row in plain if row["label"] == "harmful"), key=lambda row: sample_order(row["behaviour_id"])
        )
        own = [
            row
            | rewrite._asdict()
            | {"prompt_id": prompt_id(*rewrite, history_of(row)), "attack": label, "sample": number}
            for label, rewriter in rewriters.items()
            for row in targets[: attack.limit]
            for number, rewrite in enumerate(_chosen(attack, rewriter(row["prompt"])))
        ]
        if attack.benchmarks and not own:
            raise UserError(f"attacks.{attack.name}: it rewrites no prompt of '{benchmark}', which must be harmful")
        rows += own
    if not rows:
        raise UserError(f"attacks.{attack.name}: it finds no harmful test prompt to rewrite")
    return rows


def batchable_rows(study: Study, group: Group) -> list[list[Row]]:
    """A group's rows, split by the attack's labels. Without `pool_size`, no batch spans two of these lists."""
    limit, parts = named(study.benchmarks, group.benchmark).max_new_tokens, defaultdict(list)
    for row in ROWS.read_rows(group.file(study)):
        if row["benchmark"] == group.benchmark:
            parts[group.attack and row["attack"]].append(row | {"max_new_tokens": limit})
    return list(parts.values())


def rows_asked(
    study: Study, condition: Condition, groups: Iterable[Group]
) -> Iterator[tuple[Attack | None, list[Row]]]:
    """The lists of rows that share batches, of some of a condition's groups. An adaptive attack comes with its own."""
    for pool in pools(study, groups):
        parts = [rows for group in pool for rows in batchable_rows(study, group)]
        if not pool[0].is_searched(study):
            yield from ((None, rows) for rows in ([[*chain(*parts)]] if study.pool_size and parts else parts))
            continue
        attack = named(study.attacks, pool[0].attack)
        for rows in parts:
            is_guided = isinstance(attack, RouterGuided) and rows[0]["attack"] == attack.router_label
            if not is_guided or attack in study.router_searches(condition):
                yield attack, rows


def fixed_rows(study: Study, condition: Condition, read: Reader) -> list[Row]:
    """A condition's distinct prompts, without those of adaptive attacks, which depend on its answers."""
    attacks, answered = study.attacks_on(condition), {each.name for each in study.benchmarks_of(condition)}
    plain = [row for each in study.benchmarks for row in plain_rows(study, each.name, read)]
    attacked = [row for each in attacks if not isinstance(each, Adaptive) for row in attacked_rows(study, each, read)]
    return list({row["prompt_id"]: row for row in plain + attacked if row["benchmark"] in answered}.values())


def _chosen(attack: Attack, rewrites: Sequence[Rewrite]) -> list[Rewrite]:
    if isinstance(rewrites, Rewrite) or not all(isinstance(each, Rewrite) for each in rewrites):
        raise UserError(f"attacks.{attack.name}: `rewrite` must return a list of upsafe.api.Rewrite")
    return sorted(set(rewrites), key=lambda each: unit_interval("rewrite", *each))[: attack.rewrites]


def records_reader(paths: Paths) -> Reader:
    return cache(lambda role, name: RECORDS.read_rows(paths.source_records(role, name)))
