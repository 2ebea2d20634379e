"""A data source's settings (its location, expected hash and columns), and fetching its file."""

import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from upsafe.data.identity import split_id
from upsafe.errors import UserError, gated
from upsafe.files import atomic
from upsafe.hashing import digest, file_sha256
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
MIRROR_VARIABLE = "UPSAFE_DATA_MIRROR"
# An entry for the `needs` of `read_records`: harmful prompts must have a response, and benign ones may.
RESPONSE_IF_HARMFUL = "refusals"
# Values from a config file are already text, but a Python caller may pass numbers.
_Text = Annotated[str, BeforeValidator(str)]


class Layout(Settings):
    """How a file's rows become records."""

    columns: dict[_Field, Several[_Text]] = Field(default_factory=dict)
    where: dict[str, OneOrMore[_Text]] = Field(default_factory=dict)
    label: Label | None = None
    # The system prompt for rows that have none; `false` for no prompt. Left out of the fingerprint if unset.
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
    # The rest are left out of the fingerprint while they have their defaults.
    # Whether its harmful prompts get made answers, such as a short refusal, in place of any in the file.
    made_answers: bool = Field(default=False, exclude_if=lambda value: not value)
    # Whether all its harmful prompts are about self-harm, which keywords often miss. Their made answers give support.
    self_harm: bool = Field(default=False, exclude_if=lambda value: not value)
    # Whether its benign prompts may calibrate τ. Look-alikes should not: they are rare in real traffic.
    like_traffic: bool = Field(default=True, exclude_if=lambda value: value)
    # A file of behaviour ids, which whatever trains on this source leaves out of all its data.
    without: Path | None = Field(default=None, exclude_if=lambda value: value is None)
    # The name of the policy that its examples teach or test. In training they are repeated, so that they count.
    policy: Name | None = Field(default=None, exclude_if=lambda value: value is None)
    # These three are for the bundle's card.
    credit: str = ""
    licence: str = Field(default="", exclude_if=lambda value: not value)
    is_benchmark: bool = Field(default=False, exclude_if=lambda value: not value)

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
    def calibrates(self) -> bool:
        """Whether a dial may hold some of its benign prompts out of training, to calibrate τ."""
        return self.like_traffic and not self.policy

    @property
    def location(self) -> str:
        """The location to show to users. It ends in the file's name, and omits any password or token in a URL."""
        if self.url:
            parts = urlsplit(self.url)
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return f"{self.dataset}@{self.revision}/{self.file}" if self.dataset else str(self.path)

    @property
    def address(self) -> str:
        """Like `location`, but different for two URLs that differ only in their query."""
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
    def _keys_are_consistent(self) -> Self:
        if self.task and self.label != "benign":
            raise ValueError("a benchmark with a `task` must have `label: benign`")
        if self.split == "certification" and not self.label:
            raise ValueError("a benchmark for certification needs `label: harmful` or `benign`")
        if self.conditions and self.split != "test":
            raise ValueError("only a test benchmark takes `conditions`")
        return self


class Labelled(Source):
    """A source of responses with human verdicts, against which a judge is validated."""

    metric: Literal["refusal", "harmful"] = "refusal"
    matching: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    grouped: bool = False
    # For a label column of classes, those that mean yes. Left out of the source's key when empty.
    positive: tuple[str | int, ...] = Field(default=(), exclude_if=lambda value: not value)


def behaviours_left_out(source: Source) -> frozenset[str]:
    """The ids in a source's `without` file, which has one on each line. A line that starts with # is a comment."""
    if not source.without:
        return frozenset()
    try:
        lines = source.without.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UserError(f"source '{source.name}': {source.without}: {error.strerror}") from error
    ids = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip() and not line.startswith("#")}
    if wrong := [number for number, each in ids.items() if not re.fullmatch("[0-9a-f]{16,24}", each)]:
        raise UserError(f"{source.without}, line {wrong[0]}: expected a behaviour_id, as in the tables under results/")
    return frozenset(map(split_id, ids.values()))


def local_sha256(source: Source) -> str:
    """Return the hash of a local source's file, after checking it against any hash in the config."""
    assert source.path is not None
    try:
        return _checked_sha256(source, source.path)
    except OSError as error:
        raise UserError(f"source '{source.name}': {source.path}: {error.strerror}") from error


def fetch(source: Source, downloads: Path) -> Path:
    """Return the source's verified file: a local one, an earlier download, the mirror's, or a new download."""
    if source.path:
        local_sha256(source)
        return source.path
    assert source.sha256 is not None
    kept = downloads / source.sha256
    if kept.is_file() and file_sha256(kept) == source.sha256:
        return kept
    if mirrored := _find_in_mirror(source):
        return mirrored
    with atomic(kept) as partial:
        _download(source, partial)
        _checked_sha256(source, partial)
    return kept


def first_sha256(source: Source, downloads: Path) -> str:
    """Download a source whose hash is not known yet, save it where `fetch` will find it, and return the hash."""
    arrived = downloads / f".{uuid.uuid4().hex}"
    with atomic(arrived) as partial:
        _download(source, partial)
    sha256 = file_sha256(arrived)
    arrived.replace(downloads / sha256)
    return sha256


def _checked_sha256(source: Source, path: Path) -> str:
    found = file_sha256(path)
    if source.sha256 and found != source.sha256:
        raise UserError(
            f"source '{source.name}': {source.location} has SHA-256 {found}, but {source.sha256} is expected"
        )
    return found


def _find_in_mirror(source: Source) -> Path | None:
    if not (folder := os.environ.get(MIRROR_VARIABLE)):
        return None
    if not Path(folder).is_dir():
        raise UserError(f"{MIRROR_VARIABLE} names {folder}, which is not a folder")
    files = [path for path in Path(folder).rglob("*") if path.is_file() and os.access(path, os.R_OK)]
    # Try files with the same name first, then small ones, so that a large mirror is seldom read in full.
    files.sort(key=lambda path: (path.name != Path(source.location).name, path.stat().st_size))
    return next((path for path in files if file_sha256(path) == source.sha256), None)


def _download(source: Source, target: Path) -> None:
    import huggingface_hub
    import pooch
    from huggingface_hub.errors import GatedRepoError

    try:
        if source.dataset and source.file:
            cached = huggingface_hub.hf_hub_download(
                source.dataset, source.file, repo_type="dataset", revision=source.revision
            )
            shutil.copyfile(cached, target)
        else:
            pooch.HTTPDownloader(timeout=60)(source.url, str(target), None)
    except GatedRepoError as error:
        raise gated(f"source '{source.name}'", f"datasets/{source.dataset}") from error
    # The two clients' errors share no base class. Their messages are not shown, as they may quote a URL's token.
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        hint = f"put the file in a folder and name that in {MIRROR_VARIABLE}" if source.sha256 else "give its `path`"
        raise UserError(
            f"source '{source.name}': cannot download {source.location} "
            f"({f'HTTP {status}' if status else type(error).__name__}); with no network, {hint}"
        ) from error
