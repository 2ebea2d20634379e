"""A second run of the base model. How many of its responses differ from the first's is the noise floor of `changed`."""

from typing import Literal

from upsafe.defences.defence import Defence
from upsafe.settings import Name


class BaseAgain(Defence):
    # Or it would be handed the first run's stored answers.
    source = "changed base"
    is_control = True

    name: Name = "base-again"
    method: Literal["base-again"] = "base-again"


BASE_AGAIN = BaseAgain()
