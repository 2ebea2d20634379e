"""One of the study's dials, put on another variant's model as `upsafe rebase` would."""

from typing import Literal

from upsafe.defences.dial import Bundled
from upsafe.settings import Name


class Rebased(Bundled):
    is_control = True

    name: Name = "rebased"
    method: Literal["rebased"] = "rebased"
    dial: Name
    onto: Name
    recalibrate: bool = True
