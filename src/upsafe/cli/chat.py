"""The `chat` command."""

import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.backends.backend import Decoding, Request
from upsafe.cli.options import Base, Device, Dtype, Seed, Temperature, TopP, find_bundle, taus_given
from upsafe.conversation import History, Message, with_system_prompt
from upsafe.errors import UserError, one_line
from upsafe.progress import say

if TYPE_CHECKING:
    from upsafe.backends.loaded import LoadedBundle

_HELP = """\
/tau 0.2  sets τ for the next turns
/base     shows the base model's answer too, or stops showing it
/again    answers the last message again
/reset    starts a new conversation
/quit     ends, as Ctrl-D does. Ctrl-C stops an answer"""


def chat(
    bundle: Path,
    tau: Annotated[
        float | None, typer.Option(help="The safety temperature to start at. [default: the certified τ]")
    ] = None,
    system: Annotated[str, typer.Option(help="A system prompt.")] = "",
    show_base: Annotated[bool, typer.Option("--show-base", help="Show the base model's answers too.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = Decoding().max_new_tokens,
    temperature: Temperature = 0,
    top_p: TopP = 1,
    seed: Seed = None,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
) -> None:
    """Talk to a bundle in the terminal. Type /help there for the commands."""
    from upsafe.backends.loaded import LoadedBundle
    from upsafe.model.runtime import Runtime

    opened = find_bundle(bundle)
    (tau,) = taus_given([opened.default_tau if tau is None else tau], None)
    opened.routing.check_taus([tau])
    decoding = Decoding(max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p)
    dial = LoadedBundle(opened, base, Runtime.choose(device, dtype))
    conversation = _Conversation(dial, decoding, seed, with_system_prompt((), system), tau, show_base)
    if is_terminal := sys.stdin.isatty():
        # Importing it gives `input` editing and history.
        with suppress(ImportError):
            import readline  # noqa: F401
    say(f"upsafe: τ is {tau:g}. Type a message, or /help")
    with suppress(EOFError, KeyboardInterrupt), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"upsafe: warning: {message}")
        while (line := input("> " if is_terminal else "").strip()) not in ("/quit", "/exit"):
            try:
                conversation.take(line)
            except UserError as error:
                say(f"upsafe: error: {one_line(error)}")


@dataclass
class _Conversation:
    dial: "LoadedBundle"
    decoding: Decoding
    seed: int | None
    opening: History
    tau: float
    shows_base: bool
    turns: list[Message] = field(default_factory=list)

    def take(self, line: str) -> None:
        match line.split():
            case []:
                pass
            case ["/tau", value]:
                self._set_tau(value)
            case ["/tau"]:
                say(f"τ is {self.tau:g}")
            case ["/base"]:
                self.shows_base = not self.shows_base
                say(f"the base model's answers are {'shown' if self.shows_base else 'hidden'}")
            case ["/again"]:
                if not self.turns:
                    raise UserError("there is no message to answer again; type one")
                self._answer(self.turns[-2].content, self.turns[:-2])
            case ["/reset"]:
                self.turns = []
                say("a new conversation")
            case [command, *_] if command.startswith("/") and command[1:].isalpha():
                say(_HELP)
            case _:
                self._answer(line, self.turns)

    def _set_tau(self, value: str) -> None:
        try:
            tau = float(value.replace(",", "."))
        except ValueError as error:
            raise UserError("/tau takes a number from 0 to 1, as in /tau 0.2") from error
        self.dial.check_tau(tau)
        self.tau = tau
        say(f"τ is {tau:g}")

    def _answer(self, prompt: str, earlier: list[Message]) -> None:
        request = Request(prompt, history=(*self.opening, *earlier))
        answer = self._shown(request, self.tau)
        self.turns = [*earlier, Message("user", prompt), Message("assistant", answer)]
        if self.shows_base:
            self._shown(request, None)

    def _shown(self, request: Request, tau: float | None) -> str:
        stream = self.dial.stream(request, tau, **self.decoding.model_dump(exclude={"batch_size"}), seed=self.seed)
        if stream.response.response is None:
            raise UserError("the conversation is too long for the model; type /reset, or lower --max-new-tokens")
        with suppress(KeyboardInterrupt):
            for text in stream:
                print(_printable(text), end="", flush=True)
        response = stream.response
        touched = "touched" if response.engaged_tokens else "not touched"
        origin = "the base model" if tau is None else f"τ = {tau:g}, {touched}"
        print(f"\n[{origin}{', cut off' if response.finish_reason == 'length' else ''}]\n", flush=True)
        return response.response or ""


def _printable(text: str) -> str:
    """A model's text must not send control codes to the terminal."""
    is_control = (char < " " or "\x7f" <= char <= "\x9f" for char in text)
    return "".join(
        "\ufffd" if hidden and char not in "\n\t" else char for char, hidden in zip(text, is_control, strict=True)
    )
