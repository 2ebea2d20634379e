"""The ways in which training tools mark an answer that is not to be learnt."""

from collections.abc import Mapping
from typing import Any

from upsafe.data.values import TRUTH_VALUES, number_in, plain_value

# An answer is masked when one of these is 0 or false.
_TEACHES = (
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss", "compute_loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "train_on", "train_on_turn", "learn", "do_train", "has_loss", "use_loss"),
)
# And when one of these is true.
_HIDES = ("masked", "mask", "is_masked", "ignore", "no_loss", "skip_loss", "ignore_loss", "mask_loss")
MASK_KEYS = (*_TEACHES, *_HIDES)


def is_masked(fields: Mapping[str, Any]) -> bool:
    """Of a message, a part of one, or a row. Where a piece of an answer is masked, the rest is not the answer."""
    pieces = fields.get("train_detail")
    if isinstance(pieces, list) and any(isinstance(each, dict) and _is_off(each.get("train")) for each in pieces):
        return True
    if isinstance(inner := fields.get("metadata"), dict):
        fields = {**inner, **fields}
    hiding = [plain_value(str(fields[key])) for key in _HIDES if key in fields]
    # NeMo names the speaker whose turns are masked.
    is_hidden = any(TRUTH_VALUES.get(each) or each == "assistant" for each in hiding)
    return is_hidden or any(_is_off(fields[key]) for key in _TEACHES if key in fields)


def _is_off(value: object) -> bool:
    # A mask for each token.
    if isinstance(value, list):
        return bool(value) and all(map(_is_off, value))
    number = number_in(text := plain_value(str(value)))
    return TRUTH_VALUES.get(text) is False or (number is not None and number <= 0)
