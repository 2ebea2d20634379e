"""The `upsafe` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from upsafe import __version__
from upsafe.cli.answers import generate, score
from upsafe.cli.bundle import calibrate, rebase
from upsafe.cli.chat import chat
from upsafe.cli.data import compare, data, validate_judge
from upsafe.cli.serve import serve
from upsafe.cli.study import clean, doctor, export, init, launch, plan, report, rerun, run, status
from upsafe.errors import UserError, exit_on_user_error

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_STUDY_COMMANDS = (doctor, plan, status, report, clean)
_BUNDLE_COMMANDS = (chat, generate, score, calibrate, rebase)
for _command in (init, data, export, *_BUNDLE_COMMANDS, compare, validate_judge, *_STUDY_COMMANDS):
    app.command()(_command)
# These pass the options that they do not know on to Snakemake or vLLM.
for _wrapper in (run, rerun, serve, launch):
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(_wrapper)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """A safety dial for open language models. Start with `upsafe init DIR`."""
    if version or context.invoked_subcommand is None:
        print(f"upsafe {__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> None:
    # Skips the garbage collection at exit, which takes two seconds once torch is imported.
    atexit.register(gc.freeze)
    with exit_on_user_error():
        try:
            sys.exit(app(prog_name="upsafe", standalone_mode=False))
        except typer.Abort as error:
            raise UserError("stopped, and changed nothing") from error
        except typer.TyperException as error:
            raise UserError(error.format_message()) from error
