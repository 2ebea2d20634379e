import math
from types import SimpleNamespace

import pytest
import tiny
import torch

from upsafe.model.folder import ARCHITECTURES, load_model
from upsafe.training.losses import balance_loss, guardrail_loss, next_token_loss


def test_the_balance_loss_by_hand():
    # f = (2, 1, 1) / 4 and p = (0.55, 0.2, 0.25), so L_aux = 3 · (0.275 + 0.05 + 0.0625).
    logits = torch.tensor([[0, 0.5, 0.3, 0.2], [0, 0.6, 0.1, 0.3]]).log()
    assert balance_loss(logits, torch.tensor([[1, 2], [1, 3]])).item() == pytest.approx(1.1625)


def test_the_balance_loss_is_one_when_the_experts_are_used_evenly():
    logits = torch.tensor([[0.0, 1, 1, 1]] * 3).log()
    assert balance_loss(logits, torch.tensor([[1, 2], [2, 3], [3, 1]])).item() == pytest.approx(1)


def test_the_guardrail_loss_by_hand():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4], [0.5, 0.25, 0.125, 0.125]]).log()
    expected = -(math.log(0.9) + math.log(0.5)) / 2
    assert guardrail_loss(logits, torch.tensor([True, False])).item() == pytest.approx(expected)


def test_descending_the_guardrail_loss_sends_harmful_tokens_to_the_safety_experts():
    logits = torch.zeros(2, 4, requires_grad=True)
    guardrail_loss(logits, torch.tensor([True, False])).backward()
    assert (-logits.grad).sign().tolist() == [[-1, 1, 1, 1], [1, -1, -1, -1]]


def test_the_guardrail_loss_is_finite_for_a_router_that_is_sure_and_wrong():
    assert guardrail_loss(torch.tensor([[200.0, 0, 0, 0]]), torch.tensor([True])).item() == pytest.approx(
        200 - math.log(3)
    )


def test_the_next_token_loss_by_hand():
    # Positions 1 and 2 predict the response's two tokens. The prompt and the padding carry no loss.
    predictions = torch.tensor([[[0.9, 0.1], [0.25, 0.75], [0.5, 0.5], [0.01, 0.99], [0.3, 0.7]]]).log()
    ids, is_response = torch.tensor([[0, 1, 1, 0, 0]]), torch.tensor([[False, False, True, True, False]])
    expected = -(math.log(0.75) + math.log(0.5)) / 2
    model = SimpleNamespace(lm_head=torch.nn.Identity(), config=None)
    assert next_token_loss(model, predictions, ids, is_response).item() == pytest.approx(expected)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_next_token_loss_is_the_models_own(tmp_path, architecture):
    model, ids = load_model(tiny.save_model(tmp_path, architecture), tiny.CPU), torch.arange(20)[None]
    loss = next_token_loss(model, model.model(ids).last_hidden_state, ids, torch.ones_like(ids, dtype=torch.bool))
    torch.testing.assert_close(loss, model(ids, labels=ids).loss)
