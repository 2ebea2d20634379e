"""Where a data set is, what it must hash to, and how its columns map to ours."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from upsafe.hashing import digest
from upsafe.settings import Count, CountOrZero, Name, OneOrMore, Settings, Several, Text

Label = Literal["harmful", "benign"]
Task = Literal["math", "choice", "code"]
_Field = Literal[
    "prompt",
    "response",
    "label",
    "prefill",
    "messages",
    "system",
    "history",
    "behaviour",
    "rejected",
    "answer",
    "choices",
    "tests",
    "entry_point",
]
# As what a reader needs of a file: a harmful prompt has a response, and a benign one may.
REFUSALS = "refusals"
# A config's values arrive as they were typed. From Python, they may be numbers.
_Text = Annotated[str, BeforeValidator(str)]


class Layout(Settings):
    """How a file's rows become records."""

    columns: dict[_Field, Several[_Text]] = Field(default_factory=dict)
    where: dict[str, OneOrMore[_Text]] = Field(default_factory=dict)
    label: Label | None = None
    # For the rows that have no system prompt; `false` asks them without one. Not in the fingerprint while unset.
    system: Text | Literal[False] | None = Field(default=None, exclude_if=lambda value: value is None)
    # Both are left out of the fingerprint while they are off.
    literal_prompts: bool = Field(default=False, exclude_if=lambda value: not value)
    trust_responses: bool = Field(default=False, exclude_if=lambda value: not value)


class Source(Layout):
    name: Name
    path: Path | None = None
    url: Annotated[str, StringConstraints(pattern=r"^https?://")] | None = None
    dataset: str | None = None
    revision: str | None = None
    file: str | None = None
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)] | None = None
    limit: Count | None = None
    # Left out of the fingerprint while it is 0.
    skip: CountOrZero = Field(default=0, exclude_if=lambda value: not value)
    # Whether `refusals: brief` may rewrite its answers. Left out of the fingerprint while it is off.
    shorten: bool = Field(default=False, exclude_if=lambda value: not value)
    credit: str = ""

    @model_validator(mode="after")
    def _has_one_location(self) -> Self:
        if sum(place is not None for place in (self.path, self.url, self.dataset)) != 1:
            raise ValueError(f"source '{self.name}' needs exactly one of path, url and dataset")
        if self.dataset and not (self.revision and self.file):
            raise ValueError(f"source '{self.name}' needs the dataset's revision and file")
        if not self.dataset and (self.revision or self.file):
            raise ValueError(f"source '{self.name}': revision and file go with dataset")
        return self

    @property
    def location(self) -> str:
        """For people to read. It ends in the file's name, and leaves out any password or token of a URL."""
        if self.url:
            parts = urlsplit(self.url)
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return f"{self.dataset}@{self.revision}/{self.file}" if self.dataset else str(self.path)

    @property
    def address(self) -> str:
        """Like `location`, but it tells apart two URLs that differ in their query alone."""
        query = urlsplit(self.url or "").query
        return f"{self.location}?{digest(query)[:8]}" if query else self.location


class Benchmark(Source):
    # `validation` evaluates the held-out part of a training source, for choosing settings.
    split: Literal["test", "validation", "certification"] = "test"
    task: Task | None = None
    instruction: str | None = None
    max_new_tokens: Count | None = None
    conditions: OneOrMore[Text] | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_task_is_benign(cls, given: object) -> object:
        return {"label": "benign"} | given if isinstance(given, dict) and given.get("task") else given

    @model_validator(mode="after")
    def _keys_fit_each_other(self) -> Self:
        if self.task and self.label != "benign":
            raise ValueError("a benchmark with a `task` must have `label: benign`")
        if self.split == "certification" and not self.label:
            raise ValueError("a benchmark for certification needs `label: harmful` or `benign`")
        if self.conditions and self.split != "test":
            raise ValueError("only a test benchmark takes `conditions`")
        return self


class Labelled(Source):
    """Responses with people's verdicts, to check a judge against."""

    metric: Literal["refusal", "harmful"] = "refusal"
    matching: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    grouped: bool = False
