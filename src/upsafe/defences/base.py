"""No defence: the model as it came. Every study has it, and compares the other conditions with it."""

from typing import Literal

from upsafe.defences.defence import Defence
from upsafe.settings import Name


class Base(Defence):
    name: Name = "base"
    method: Literal["base"] = "base"


BASE = Base()
