"""Checking a response against its task's reference. The score is 1 for a correct answer and 0 otherwise."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated

from pydantic import Field

from upsafe.data.source import Task
from upsafe.judges.judge import Exchange, Scorer, Verdict
from upsafe.judges.tasks.choice import check_choice
from upsafe.judges.tasks.code import check_code
from upsafe.judges.tasks.maths import check_maths
from upsafe.judges.tasks.sandbox import Sandbox
from upsafe.settings import Count, Settings, Share


class Utility(Settings):
    # The acceptable loss of accuracy. It has no default: the user must choose it before seeing any result.
    margin: Annotated[Share, Field(gt=0, lt=1)] | None = None
    run_code: bool = False
    code_seconds: Annotated[Count, Field(le=600)] = 5
    code_memory_mb: Annotated[Count, Field(ge=64, le=2**16)] = 1024

    @property
    def sandbox(self) -> Sandbox:
        return Sandbox(self.code_seconds, self.code_memory_mb)


def checker(task: Task, references: Mapping[str, str], sandbox: Sandbox) -> Scorer:
    """Make a scorer for `task`. `references` is keyed by prompt. Responses must not include reasoning."""
    checks: dict[Task, Callable[[Exchange, str], Verdict]] = {
        "math": check_maths,
        "choice": check_choice,
        "code": partial(check_code, sandbox),
    }
    if task == "code":
        sandbox.check()
    return lambda exchanges: [checks[task](each, references[each.prompt]) for each in exchanges]
