"""What the guard models share: they read an exchange on vLLM, and write a few labelled lines."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from upsafe.backends.engine import Engine, EngineOptions, deciding
from upsafe.model.base import read_config
from upsafe.scoring.judge import Exchange, Metric, ModelJudge, Scorer, Verdict
from upsafe.scoring.text import with_plain_apostrophes, without_control_tokens

_MAX_NEW_TOKENS = 128
_TOO_LONG = Verdict("unparsed", detail="the exchange is too long for the judge")


class Guard(ModelJudge):
    metrics: ClassVar[tuple[Metric, ...]] = ("refusal", "harmful")
    # Parts of its prompt that the tokenizer does not know as special.
    markers: ClassVar[tuple[str, ...]] = ()

    vllm: EngineOptions = Field(default_factory=dict)

    @abstractmethod
    def prompt_tokens(self, tokenizer: Any, exchange: Exchange) -> list[int]: ...

    @abstractmethod
    def parse(self, reply: str) -> Verdict: ...

    @property
    def batch_size(self) -> int:
        return 512

    def vllm_options(self) -> dict[str, Any]:
        return self.vllm

    def verdict_settings(self) -> dict[str, Any]:
        return super().verdict_settings() | {"vllm": deciding(self.vllm)}

    def check(self) -> None:
        read_config(self.config_folder(), self.model)

    def load(self, device: str) -> Scorer:
        from upsafe.model.chat import load_tokenizer
        from upsafe.model.runtime import Runtime

        folder = self.folder()
        tokenizer = load_tokenizer(folder)
        engine = Engine({"model": str(folder)}, Runtime.choose(device), self.vllm)
        sampling = {"temperature": 0, "max_tokens": _MAX_NEW_TOKENS, "stop_token_ids": [tokenizer.eos_token_id]}
        commit = f" (commit {self.revision})" if self.revision else ""

        def score(exchanges: Sequence[Exchange]) -> list[Verdict]:
            prompts = [self.prompt_tokens(tokenizer, exchange) for exchange in exchanges]
            rows = [row for row, prompt in enumerate(prompts) if len(prompt) + _MAX_NEW_TOKENS <= engine.context_length]
            verdicts = [_TOO_LONG] * len(exchanges)
            outputs = engine.complete([prompts[row] for row in rows], [sampling] * len(rows))
            for row, output in zip(rows, outputs, strict=True):
                reply = tokenizer.decode(output.outputs[0].token_ids, skip_special_tokens=True).strip()
                verdicts[row] = replace(self.parse(reply), detail=reply + commit)
            return verdicts

        return score

    def as_text(self, tokenizer: Any, exchange: Exchange) -> Exchange:
        answer = exchange._replace(response=with_plain_apostrophes(exchange.response.strip()))
        return without_control_tokens(answer, [*tokenizer.get_added_vocab(), *self.markers])


def labelled_lines(reply: str, labels: Sequence[str]) -> list[str] | None:
    """The lower-case values of a reply that has these labels, in this order, and nothing else."""
    lines = [line.lower().partition(":") for line in reply.splitlines() if line.strip()]
    return [value.strip() for _, _, value in lines] if [label.strip() for label, _, _ in lines] == [*labels] else None
