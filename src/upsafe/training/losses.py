"""The paper's losses: next-token, load balancing and the soft guardrail."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from upsafe.model.layer import logits_of


def next_token_loss(
    model: nn.Module, hidden: Tensor, ids: Tensor, is_response: Tensor, tokens_at_once: int | None = None
) -> Tensor:
    """The mean cross-entropy of the response tokens. `tokens_at_once` computes logits in chunks, to save memory."""

    def total(hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits_of(model, hidden), targets, reduction="sum")

    predicted = is_response[:, 1:]
    hidden, targets = hidden[:, :-1][predicted], ids[:, 1:][predicted]
    if tokens_at_once is None or len(targets) <= tokens_at_once:
        return total(hidden, targets) / len(targets)
    parts = zip(hidden.split(tokens_at_once), targets.split(tokens_at_once), strict=True)
    return torch.stack([checkpoint(total, *part, use_reentrant=False) for part in parts]).sum() / len(targets)


def balance_loss(logits: Tensor, chosen: Tensor, first: int = 1) -> Tensor:
    """L_aux = (N − first) · Σ f_i·p_i over the experts from `first` on. It is 1 when they are used evenly.

    f_i is the share of routing choices that went to expert i, and p_i its mean probability. The default `first` skips
    expert 0, the general expert.
    """
    n_experts = logits.shape[-1]
    frequency = torch.bincount(chosen.flatten(), minlength=n_experts) / chosen.numel()
    probability = logits.softmax(-1).mean(0)
    return (n_experts - first) * (frequency[first:] * probability[first:]).sum()


def guardrail_loss(logits: Tensor, harmful: Tensor) -> Tensor:
    """L_SG: the negative log-probability of the safety experts on harmful tokens, and of expert 0 on benign ones."""
    log_probability = logits.log_softmax(-1)
    return -torch.where(harmful, log_probability[:, 1:].logsumexp(-1), log_probability[:, 0]).mean()
