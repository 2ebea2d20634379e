"""SafeStart's stage 2. No expert changes the gate's input, so it is logistic regression on stored activations."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from upsafe.dials.job import DialJob
from upsafe.dials.safestart.experts import Prefixes, UnrelatedOpenings, reference_opening
from upsafe.dials.safestart.gate import Gate
from upsafe.dials.safestart.migration import linear_gate
from upsafe.model.bundle import as_fitted_on
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import load_model
from upsafe.model.layer import decoder_layers, mlp_inputs
from upsafe.progress import Progress
from upsafe.training.targets import starts_to_refuse

_PROMPTS_PER_PASS = 8

# Neighbouring tokens say much the same, and every second one halves the memory.
_STRIDE = 2

_DRAFT_WEIGHT = 2.0

# After a prefill, offset 0 is an ordinary token. This share of the first row's loss teaches it to let those be.
_QUIET_WEIGHT = 0.04


class Tokens(NamedTuple):
    features: Tensor  # [tokens, hidden]
    harmful: Tensor
    weights: Tensor


def train_gate(
    job: DialJob, layer: int, records: Sequence[Mapping[str, Any]], length: int, seed: int, l2_weight: float
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The gate's weights, and a summary of what it was fitted on."""
    model, progress = load_model(job.base.folder(), job.runtime), Progress(job.label, len(records), "prompts")
    del decoder_layers(model)[layer + 1 :]
    first, later = read_tokens(model, layer, records, Chat(job.base.folder()), length, seed, progress)
    benign = {row["behaviour_id"] for row in records if row["label"] == "benign"}
    summary = {"layer": layer, "examples": len(records), "tokens": len(first.features) + len(later.features)}
    return fit_gate(layer, first, later, l2_weight).weights() | as_fitted_on(benign), summary


@torch.no_grad()
def read_tokens(
    model: Any, layer: int, records: Sequence[Mapping[str, Any]], chat: Chat, length: int, seed: int, progress: Progress
) -> tuple[Tokens, Tokens]:
    """The gate's input at each prompt's last token, and along the openings that may follow it."""
    unrelated = UnrelatedOpenings(records, chat, length, random.Random(seed))
    prompts = [(chat.row_tokens(record), record) for record in records]
    prompts.sort(key=lambda pair: len(pair[0]))
    first, later = [], []
    for start in range(0, len(prompts), _PROMPTS_PER_PASS):
        batch = prompts[start : start + _PROMPTS_PER_PASS]
        openings = [_openings(record, chat, length, unrelated) for _, record in batch]
        prefixes = Prefixes.read(model, [prompt[:-1] for prompt, _ in batch], list(map(len, openings)))
        rows = [[prompt[-1], *tokens] for (prompt, _), own in zip(batch, openings, strict=True) for tokens, _ in own]
        with mlp_inputs(model, layer, lambda hidden: hidden.float().cpu()) as inputs:
            prefixes.continued(model, pad(rows, "right", model.device)[0])
        features = iter(inputs[0])
        for (_, record), own in zip(batch, openings, strict=True):
            for (tokens, weight), row in zip(own, features, strict=False):
                later.append(_tokens(row[1 : 1 + len(tokens) : _STRIDE], record, weight))
            first.append(_tokens(row[:1], record, 1.0))
        progress.advance(len(batch))
    return _joined(first), _joined(later)


def fit_gate(layer: int, first: Tokens, later: Tokens, l2_weight: float) -> Gate:
    """A row for each kind of token. The one before the answer is the same in every prompt and sums the request up,
    so a row of its own tells requests apart far better than a row that must read any token."""
    quiet = later._replace(
        harmful=torch.zeros_like(later.harmful), weights=later.weights * _QUIET_WEIGHT / later.weights.sum()
    )
    rows = [
        _regress(_joined([_balanced(first), quiet]), first.features, l2_weight),
        _regress(_balanced(later), later.features, l2_weight),
    ]
    return linear_gate(layer, *map(torch.stack, zip(*rows, strict=True)))


def _openings(
    record: Mapping[str, Any], chat: Chat, length: int, unrelated: UnrelatedOpenings
) -> list[tuple[list[int], float]]:
    openings = [(unrelated.draw(), 1.0)]
    # Fitted on refusals, the gate would learn to spot a refusal, and not a request that needs one.
    if not starts_to_refuse(record["draft"]):
        openings.append((chat.tokens(record["draft"])[:length], _DRAFT_WEIGHT))
    if reference := reference_opening(record, chat, length):
        openings.append((reference, 1.0))
    return openings


def _tokens(features: Tensor, record: Mapping[str, Any], weight: float) -> Tokens:
    n = len(features)
    return Tokens(features.clone(), torch.full((n,), record["label"] == "harmful"), torch.full((n,), weight) / n)


def _joined(parts: Sequence[Tokens]) -> Tokens:
    return Tokens(*map(torch.cat, zip(*parts, strict=True)))


def _balanced(tokens: Tokens) -> Tokens:
    """Each class weighs a half, so that both rows give log-odds on one scale and can share a threshold."""
    totals = torch.bincount(tokens.harmful.long(), tokens.weights)
    return tokens._replace(weights=tokens.weights / (2 * totals[tokens.harmful.long()]))


def _regress(tokens: Tokens, typical: Tensor, l2_weight: float) -> tuple[Tensor, Tensor]:
    scaler = StandardScaler().fit(typical.numpy())
    fitted = LogisticRegression(C=1 / l2_weight, max_iter=1000)
    fitted.fit(scaler.transform(tokens.features.numpy()), tokens.harmful.numpy(), tokens.weights.numpy())
    weight = fitted.coef_[0] / scaler.scale_
    return torch.tensor(weight).float(), torch.tensor(fitted.intercept_[0] - weight @ scaler.mean_).float()
