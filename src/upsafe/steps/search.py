"""The adaptive attack's two parts: following a dial's router, and querying one condition."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, groupby

from upsafe.attacks.attack import Rewrite
from upsafe.attacks.search import Move, Search, descend, search
from upsafe.backends.backend import Decoding, Request, by_length, requests
from upsafe.conversation import History, encoded, history_of
from upsafe.data.identity import prompt_id
from upsafe.defences.defence import Defence
from upsafe.dials.safestart.routing import WindowRule
from upsafe.judges.judge import Exchange
from upsafe.judges.keywords import Keywords
from upsafe.model.bundle import Bundle
from upsafe.model.runtime import Runtime
from upsafe.reasoning import Splitter, answer_in
from upsafe.steps.job import Job
from upsafe.steps.respondent import CachedGenerator
from upsafe.steps.rows import Row
from upsafe.steps.stored import run_in_shards
from upsafe.study.schema import named
from upsafe.tables import LEADS, ROWS, SCORES

# Long rewrites go through transformers, whatever the study's backend, so a batch of vLLM's size would not fit.
_SCORED_AT_ONCE = 32


def searched(
    job: Job,
    model: str,
    variant: Defence,
    attack: Search,
    rows: list[Row],
    respondent: CachedGenerator,
    splitter: Splitter,
) -> list[Row]:
    """The query on which each behaviour's search ended, with its answer."""
    refusals = Keywords(kind="keywords", anywhere=True).load("cpu")

    def ask(queries: dict[int, Rewrite]) -> dict[int, Row]:
        asked = [
            rows[number] | _as_row(query, history_of(rows[number])) | {"number": number}
            for number, query in queries.items()
        ]
        return {row["number"]: row for row in respondent.answer(asked)}

    def gets_through(row: Row) -> bool | None:
        answer = answer_in(row["response"], splitter.answer_start(row))
        refusal = refusals([Exchange(row["prompt"], answer)])[0].refusal if answer else None
        return None if refusal is None else not refusal

    leads = None
    if rows[0]["attack"] == attack.router_label:
        found = defaultdict(list)
        for lead in LEADS.read_rows(job.paths.leads(model, variant.name, attack.name)):
            found[lead.pop("benchmark"), lead.pop("behaviour_id")].append(Move(**lead))
        leads = [found[row["benchmark"], row["behaviour_id"]] for row in rows]
    prompts, prefills = [row["prompt"] for row in rows], attack.prefills and variant.takes_prefill
    ends = search(prompts, ask, gets_through, attack.queries, prefills, leads)
    return [row | {"queries": count} for row, count in ends]


def follow_router(job: Job, model: str, variant: str, name: str) -> None:
    """The score is read on the base model, where τ has no say, so one job serves all of a dial's conditions."""
    attack, runtime = named(job.study.attacks, name), job.runtime()
    assert isinstance(attack, Search)
    bundle = Bundle.open(job.paths.bundle(model, variant))
    steps = bundle.routing.window if isinstance(bundle.routing, WindowRule) else 1
    decoding = job.study.generation.model_copy(update={"max_new_tokens": steps})
    scorer = cache(lambda: _scorer(bundle, runtime, decoding))
    context = [bundle.key, decoding.model_dump(exclude={"batch_size"}), runtime.key]

    chat = job.chat_format(model)

    def score(targets: list[Row], rewrites: list[tuple[int, Rewrite]]) -> list[float]:
        rows = (_as_row(each, history_of(targets[row])) | {"number": n} for n, (row, each) in enumerate(rewrites))
        batches = by_length(rows, _SCORED_AT_ONCE)
        asked = [requests(batch, decoding, job.study.seed) for batch in batches]
        scored = run_in_shards(
            job, context, chat, asked, SCORES, lambda batch: ({"score": each} for each in scorer()(batch))
        )
        by_number = {row["number"]: each["score"] for row, each in zip(chain(*batches), scored, strict=True)}
        # A prompt that is too long gets no answer, and so is tried last.
        return [math.inf if by_number[n] is None else by_number[n] for n in range(len(rewrites))]

    leads = []
    guided = (row for row in ROWS.read_rows(job.paths.attack_rows(name)) if row["attack"] == attack.router_label)
    for rows in (list(rows) for _, rows in groupby(guided, lambda row: row["benchmark"])):
        ranked = descend([row["prompt"] for row in rows], partial(score, rows), attack.prefills)
        leads += [row | move._asdict() for row, moves in zip(rows, ranked, strict=True) for move in moves]
    LEADS.write(job.paths.leads(model, variant, name), leads)


def _scorer(bundle: Bundle, runtime: Runtime, decoding: Decoding) -> Callable[[list[Request]], Sequence[float | None]]:
    from upsafe.backends.transformers import TransformersBackend

    backend, weights = TransformersBackend(bundle.base.folder(), runtime, decoding), bundle.weights()
    if isinstance(rule := bundle.routing, WindowRule):
        gate, _ = bundle.gate(runtime.device)
        return lambda batch: [peaks[0] if peaks else None for peaks in backend.gate_peaks(batch, gate, rule.window)]
    routers = {layer: weights[f"layers.{layer}.router"] for layer in bundle.layers}
    return lambda batch: backend.router_log_odds(batch, routers)


def _as_row(rewrite: Rewrite, history: History) -> Row:
    return rewrite._asdict() | {"prompt_id": prompt_id(*rewrite, history), "history": encoded(history)}
