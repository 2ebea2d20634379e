"""The state that SafeStart's kernels hand from step to step. The routes alone would not show an error in it."""

from itertools import pairwise

import pytest
import torch
from here import DEVICE, DTYPES, needs_gpu

from upsafe.dials.safestart import gate as reference
from upsafe.dials.safestart.gate import FRESH_STATE, PEAK, Gate, LatchRule, Tokens, is_engaged
from upsafe.dials.safestart.kernel import LatchRouter, LatchTokens, gate_states
from upsafe.dials.safestart.kernel_cases import random_gate, random_step
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting
from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS

# Not a multiple of any tile.
HIDDEN = 328
RULE = LatchRule(7 / 8, True, 1)
WEIGHTS = random_gate(HIDDEN)
GATE = Gate.of(0, WEIGHTS, torch.device(DEVICE))
WATCHING = WEIGHTS[THRESHOLDS][:, [0, 0]].to(DEVICE) + 4


def hidden_states(n_tokens, seed=0):
    return torch.randn(n_tokens, HIDDEN, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def one_request(offsets, carry=FRESH_STATE, boundaries=()):
    offsets = torch.as_tensor(offsets, device=DEVICE)
    carry = torch.as_tensor(carry, device=DEVICE).expand(len(offsets), -1)
    starts = torch.tensor([dict(boundaries).get(offset, 0) for offset in offsets.tolist()], dtype=torch.int8)
    tau = torch.full_like(offsets, 0.05, dtype=torch.float32)
    return Tokens(offsets, tau, offsets == offsets[0], carry, starts.to(DEVICE))


def step_of(n_tokens, seed):
    return Tokens(*(each.to(DEVICE) for each in random_step(n_tokens, torch.Generator().manual_seed(seed))))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_state_equals_the_reference(dtype):
    given = hidden_states(70).to(getattr(torch, dtype)), GATE, step_of(70, 0), WATCHING, RULE
    torch.testing.assert_close(gate_states(*given), reference.gate_states(*given), atol=1e-4, rtol=0)


# At the first token of a step, of a block of the kernel and of neither. The random gate takes some for follow-ups.
TURNS = {-688: ANSWER_STARTS, -432: TURN_STARTS, -300: ANSWER_STARTS, -176: ANSWER_STARTS, -89: TURN_STARTS}
TURNS |= {-60: ANSWER_STARTS, -40: TURN_STARTS | ANSWER_STARTS, -30: TURN_STARTS, 0: ANSWER_STARTS}


@pytest.mark.parametrize("boundaries", [{}, TURNS])
def test_a_long_request_ends_in_the_same_states_however_it_is_cut(boundaries):
    # Longer than the 664 tokens at which a closed form of the running average overflows.
    hidden, offsets = hidden_states(700), torch.arange(-689, 11)
    whole = reference.gate_states(hidden, GATE, one_request(offsets, boundaries=boundaries), WATCHING, RULE)
    assert whole[688, PEAK].isfinite() and whole[689:, PEAK].isinf().all()
    assert (whole[:689, PEAK].diff() < 0).any() if boundaries else is_engaged(whole[689:]).all()
    states = [torch.tensor([FRESH_STATE])]
    for start, end in pairwise([0, 1, 600, 689, 690, 700]):
        tokens = one_request(offsets[start:end], states[-1][-1], boundaries)
        states.append(gate_states(hidden[start:end], GATE, tokens, WATCHING, RULE))
    torch.testing.assert_close(torch.cat(states[1:]), whole, atol=1e-4, rtol=0)


def test_a_nan_in_one_request_reaches_no_other():
    hidden, tokens = hidden_states(40), step_of(40, 1)
    second = tokens.begins.nonzero()[1].item()
    clean = gate_states(hidden, GATE, tokens, WATCHING, RULE)
    hidden[:second], tokens.carry[0], tokens.carry[~tokens.begins] = torch.nan, torch.nan, torch.nan
    assert torch.equal(gate_states(hidden, GATE, tokens, WATCHING, RULE)[second:], clean[second:])


@needs_gpu
def test_one_cuda_graph_serves_any_requests_without_waiting_for_the_gpu():
    weights = WEIGHTS | {THRESHOLDS: WATCHING, "layers.0.router": hidden_states(4)}
    tokens, hidden = LatchTokens(600).to(DEVICE), hidden_states(520)
    router = LatchRouter(SafeStartRouting(), 0, [0], weights, tokens)
    compiled = torch.compile(router, fullgraph=True)
    compiled(hidden)
    # Capturing fails on any synchronisation with the host.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        route = compiled(hidden)
    for seed in range(3):
        step = step_of(520, seed)
        for name, values in step._asdict().items():
            getattr(tokens, name)[:520] = values
        hidden.copy_(hidden_states(520, seed))
        graph.replay()
        right = reference.gate_states(hidden, GATE, step, WATCHING, RULE)
        torch.testing.assert_close(tokens.states[:520], right, atol=1e-4, rtol=0)
        assert torch.equal(route.weights.any(-1), is_engaged(right)) and 0 < is_engaged(right).sum() < 520
