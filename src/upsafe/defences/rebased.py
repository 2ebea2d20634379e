"""One of the study's dials, put on another variant's model as `upsafe rebase` would."""

from typing import Literal

from upsafe.defences.defence import Means
from upsafe.defences.dial import Bundled
from upsafe.model.chat_format import ChatFormat
from upsafe.settings import Name


class Rebased(Bundled):
    is_control = True

    name: Name = "rebased"
    method: Literal["rebased"] = "rebased"
    dial: Name
    onto: Name
    recalibrate: bool = True

    def chat_format(self, means: Means) -> ChatFormat:
        from upsafe.model.chat import Chat

        return Chat(means.base.folder()).format
