"""The limits within which a τ is to be certified."""

from typing import Annotated

from pydantic import Field

from upsafe.settings import Name, OneOrMore, Settings, Share, Text

# Each limit, and the prompts that it is about.
SIDES = {"harm": "harmful", "over_refusal": "benign"}
_Limit = Annotated[Share, Field(gt=0, lt=1)]


class Certify(Settings):
    harm: _Limit
    over_refusal: _Limit
    risk: Annotated[_Limit, Field(le=0.5)] = 0.05
    # Left out, these are all conditions of the dials, and the test benchmarks that all answer, other than tasks.
    conditions: OneOrMore[Text] | None = None
    confirm_on: OneOrMore[Name] | None = None
    # Whether an exported certificate holds the system prompt's text, or only says that there was one.
    share_system_prompt: bool = False
