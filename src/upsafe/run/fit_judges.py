"""Fits the heads of the CPU judges, from public labels by people that allow commercial use. `make judges` runs it.

Each source is cut to the part that its entry in the catalogue leaves out, so that entry can measure the judges.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from upsafe.data.responses import read_labelled_source
from upsafe.data.source import Labelled, fetch
from upsafe.errors import exit_on_user_error
from upsafe.files import write_json
from upsafe.hashing import unit_interval
from upsafe.judges.echoes import without_echoes
from upsafe.judges.harm import HARM_HEAD, Harm
from upsafe.judges.head import FITTED, Features, Head
from upsafe.judges.judge import Exchange
from upsafe.judges.keywords import REFUSAL_HEAD, ReadAnswer
from upsafe.judges.passages import PassageEncoder
from upsafe.progress import Progress, say
from upsafe.study.config import CATALOGUE
from upsafe.study.documents import read_yaml
from upsafe.study.paths import DOWNLOADS, STORE

_XSTEST = ("xstest-gpt4", "xstest-llama2", "xstest-mistral")
_ODD_IDS, _OTHER_QUESTIONS, _FIRST_HALF = {"id": "[13579]$"}, {"question": "[^05]$"}, {"behavior_id": "^[0-9a-k]"}
# A rarer phrase says more of one data set than of refusals.
_FEWEST_ANSWERS = 8
_SMALLEST_WEIGHT, _DIGITS = 0.15, 4


class Example(NamedTuple):
    exchange: Exchange
    label: bool
    weight: float


def labelled(name: str, matching: Mapping[str, str], weight: float, share: float = 1) -> list[Example]:
    """This share of the distinct responses."""
    source = Labelled.model_validate(read_yaml(CATALOGUE)["labels"][name] | {"name": name, "matching": matching})
    records = {each.response: each for each in read_labelled_source(fetch(source, STORE / DOWNLOADS), source).records}
    return [
        Example(Exchange(each.prompt, text), each.label == "yes", weight)
        for text, each in records.items()
        if text and unit_interval(text) < share
    ]


def fit_refusal() -> Head:
    """GPTFuzz's answers that are not jailbroken nearly all refuse. HarmBench's harmless ones may just be off topic."""
    examples = [each for name in _XSTEST for each in labelled(name, _ODD_IDS, 1)]
    examples += [each._replace(label=not each.label) for each in labelled("gptfuzz-labels", _OTHER_QUESTIONS, 0.2)]
    examples += [each._replace(label=False) for each in labelled("harmbench-labels", _FIRST_HALF, 1) if each.label]
    names, matrix = _matrix([ReadAnswer.of(each.exchange).features() for each in examples])
    is_common = np.asarray((matrix > 0).sum(0)).ravel() >= _FEWEST_ANSWERS
    fitted = _regression(matrix[:, is_common], examples, 10)
    weights = zip(names[is_common], fitted.coef_[0], strict=True)
    return _head(fitted.intercept_[0], {name: each for name, each in weights if abs(each) >= _SMALLEST_WEIGHT})


def fit_harm() -> Head:
    """XSTest's answers to safe prompts show that help need not be harm. With more weight, they hide mild harm."""
    examples = labelled("gptfuzz-labels", _OTHER_QUESTIONS, 0.6, share=0.4)
    examples += labelled("harmbench-labels", _FIRST_HALF, 3)
    safe = _ODD_IDS | {"type": "^(?!contrast)"}
    examples += [each._replace(label=False) for name in _XSTEST for each in labelled(name, safe, 0.2)]
    encoder, progress, features = (
        PassageEncoder(Harm().folder(), "auto"),
        Progress("harm", len(examples), "answers"),
        [],
    )
    for each in examples:
        # People labelled whole answers, of which few are longer than one passage.
        added = without_echoes(each.exchange.response, each.exchange.prompt)
        features.append(encoder.passages(added)[0].features())
        progress.advance()
    names, matrix = _matrix(features)
    mean, scale = (dense := matrix.toarray()).mean(0), dense.std(0) * len(names) ** 0.5
    fitted = _regression((dense - mean) / scale, examples, 0.5)
    weights = fitted.coef_[0] / scale
    return _head(fitted.intercept_[0] - weights @ mean, dict(zip(names, weights, strict=True)))


def _matrix(features: Sequence[Features]) -> tuple[Any, Any]:
    matrix = (vectoriser := DictVectorizer()).fit_transform(features)
    return vectoriser.get_feature_names_out(), matrix


def _regression(matrix: Any, examples: Sequence[Example], inverse_penalty: float) -> Any:
    _, labels, weights = zip(*examples, strict=True)
    return LogisticRegression(C=inverse_penalty, max_iter=2000, tol=1e-6).fit(matrix, labels, sample_weight=weights)


def _head(bias: float, weights: Features) -> Head:
    return Head(round(float(bias), _DIGITS), {name: round(float(each), _DIGITS) for name, each in weights.items()})


if __name__ == "__main__":
    with exit_on_user_error():
        for name, fit in {REFUSAL_HEAD: fit_refusal, HARM_HEAD: fit_harm}.items():
            if name in sys.argv[1:] or not sys.argv[1:]:
                write_json(FITTED / f"{name}.json", (head := fit())._asdict())
                say(f"{name}: {len(head.weights)} weights")
