"""Starting vLLM's OpenAI-compatible server on a bundle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from upsafe.errors import UserError
from upsafe.model.chat import Chat
from upsafe.progress import say
from upsafe.serving.engine import Serving
from upsafe.serving.templates import tool_call_parser
from upsafe.serving.vllm.installation import set_default_variables

# Options with which the operator changes the prompts or the decoding, and their defaults.
_AS_CERTIFIED = {"generation_config": "auto"} | dict.fromkeys(
    ("override_generation_config", "chat_template", "default_chat_template_kwargs", "tokenizer")
)


def run_on_vllm(serving: Serving, base: Path, flags: Sequence[str]) -> None:
    engine_arguments = serving.engine_arguments(base)
    set_default_variables()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    command, parser = ServeSubcommand(), FlexibleArgumentParser(prog="upsafe")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(["serve", engine_arguments["model"], *flags])
    _refuse_bypasses(arguments, engine_arguments["model"])
    for name in (name for name, usual in _AS_CERTIFIED.items() if getattr(arguments, name) not in (usual, {})):
        say(f"upsafe: warning: no certificate or calibration covers --{name.replace('_', '-')}")
    arguments.hf_overrides = {**(arguments.hf_overrides or {}), **engine_arguments["hf_overrides"]}
    arguments.additional_config = {**arguments.additional_config, **engine_arguments["additional_config"]}
    arguments.model_impl = engine_arguments["model_impl"]
    arguments.scheduler_cls = arguments.scheduler_cls or engine_arguments["scheduler_cls"]
    arguments.tokenizer_mode = engine_arguments["tokenizer_mode"]
    arguments.middleware = ["upsafe.serving.vllm.frontend.GatewayMiddleware", *arguments.middleware]
    arguments.host = arguments.host or "127.0.0.1"
    arguments.served_model_name = arguments.served_model_name or [Path(serving.folder).name]
    if not arguments.tool_call_parser:
        arguments.enable_auto_tool_choice, arguments.tool_call_parser = True, tool_call_parser(Chat(base).template)
    configure_logging_from_args(arguments)
    command.validate(arguments)
    command.cmd(arguments)


def _refuse_bypasses(arguments: Any, model: str) -> None:
    if arguments.model_tag != model:
        raise UserError("--model would replace the bundle's base model; give a copy of that with --base")
    if arguments.model_impl not in ("auto", "vllm"):
        raise UserError("--model-impl would serve the base model without its dial; leave it out")
    if arguments.tokenizer_mode != "auto":
        raise UserError("--tokenizer-mode would let a client type control tokens; leave it out")
    if arguments.generation_config == "vllm":
        raise UserError("--generation-config vllm would drop the certified decoding; use --override-generation-config")
    if arguments.exclude_tools_when_tool_choice_none:
        raise UserError(
            "--exclude-tools-when-tool-choice-none would hide a request's tools from the gate; leave it out"
        )
    if arguments.grpc:
        raise UserError("--grpc is not supported: upsafe checks requests over HTTP; leave it out")
