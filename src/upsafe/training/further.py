"""Further training of a base model with TRL (fine-tuning or DPO), as a user might do after a dial was trained."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import PrinterCallback, TrainerCallback
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from upsafe.conversation import Message, as_dicts, history_of
from upsafe.errors import UserError
from upsafe.model.adapters import lora_config
from upsafe.model.chat import ControlTokens, Escape
from upsafe.model.folder import load_model, load_tokenizer
from upsafe.model.runtime import Runtime
from upsafe.progress import Progress
from upsafe.reasoning import markers_in
from upsafe.training.settings import FurtherStage

# The trainer writes this file last, so it marks a complete checkpoint.
CHECKPOINT_MARKS = "checkpoint-*/trainer_state.json"
_N_CHECKPOINTS = 5


class Trainer:
    def __init__(self, base: Path, runtime: Runtime, rank: int | None, stage: FurtherStage, seed: int) -> None:
        self._base, self._runtime, self._rank, self._stage, self._seed = base, runtime, rank, stage, seed

    def train(
        self, label: str, objective: str, records: Sequence[Mapping[str, Any]], scratch: Path, target: Path
    ) -> dict[str, float]:
        """Train, resuming from any checkpoint in `scratch`, and save the full model to `target`."""
        datasets.disable_progress_bars()
        runtime, tokenizer = self._runtime, _with_control_tokens_escaped(load_tokenizer(self._base))
        # Padding is masked, so any token will do, and a tokenizer's own may lie outside the model's embeddings.
        tokenizer.pad_token = tokenizer.eos_token
        # Small updates would be rounded away in bfloat16 weights.
        model = load_model(self._base, runtime if self._rank else Runtime(runtime.device, torch.float32))
        configs = model.config.to_dict(), model.generation_config.to_dict()
        torch.manual_seed(self._seed)
        rows = datasets.Dataset.from_list([_conversation(record, objective) for record in records])
        trainer: Any = (DPOTrainer if objective == "dpo" else SFTTrainer)(
            model.requires_grad_(not self._rank),
            args=self._arguments(objective, scratch),
            train_dataset=rows,
            processing_class=tokenizer,
            peft_config=lora_config(self._rank) if self._rank else None,
            callbacks=[_ProgressCallback(label)],
        )
        if not (n_examples := len(trainer.train_dataset)):
            raise UserError(f"{label}: training.max_tokens leaves no room for any response")
        trainer.remove_callback(PrinterCallback)
        latest = max(scratch.glob(CHECKPOINT_MARKS), key=lambda path: path.stat().st_mtime, default=None)
        trainer.train(resume_from_checkpoint=latest and str(latest.parent))
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        trained = trainer.model.merge_and_unload() if self._rank else trainer.model
        # Undo the trainer's changes to the configs, so that the copy differs from the base only in its weights.
        for config, before in zip((trained.config, trained.generation_config), configs, strict=True):
            for key in ("use_cache", "pad_token_id", "bos_token_id", "eos_token_id"):
                setattr(config, key, before.get(key))
        trained.to(runtime.dtype).save_pretrained(target)
        load_tokenizer(self._base).save_pretrained(target)
        return {"examples": n_examples, "steps": len(losses), "first loss": losses[0], "last loss": losses[-1]}

    def _arguments(self, objective: str, scratch: Path) -> Any:
        stage, on_cpu = self._stage, self._runtime.device.type == "cpu"
        micro_batch_size = math.gcd(stage.micro_batch_size, stage.batch_size)
        shared: dict[str, Any] = {
            "output_dir": str(scratch),
            "num_train_epochs": stage.epochs,
            "learning_rate": stage.learning_rate,
            "lr_scheduler_type": "cosine",
            "warmup_steps": min(stage.warmup, 0.999),
            "per_device_train_batch_size": micro_batch_size,
            "gradient_accumulation_steps": stage.batch_size // micro_batch_size,
            "max_grad_norm": stage.max_grad_norm,
            "max_length": stage.max_tokens,
            "seed": self._seed,
            "use_cpu": on_cpu,
            "bf16": self._runtime.dtype == torch.bfloat16,
            "activation_checkpointing": not on_cpu,
            "save_steps": 1 / _N_CHECKPOINTS,
            "save_total_limit": 1,
            "logging_steps": 1,
            "disable_tqdm": True,
            "report_to": "none",
        }
        return DPOConfig(**shared, beta=stage.beta) if objective == "dpo" else SFTConfig(**shared)


class _ProgressCallback(TrainerCallback):
    def __init__(self, label: str) -> None:
        self._label = label

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._progress = Progress(self._label, state.max_steps, "steps", done=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._progress.advance()


def _with_control_tokens_escaped(tokenizer: Any) -> Any:
    """Patch `apply_chat_template`, which TRL calls, so that control tokens typed in a message stay plain text."""
    render, control = tokenizer.apply_chat_template, ControlTokens(tokenizer)
    markers = [marker for each in markers_in(" ".join(control.ids)) for marker in each]

    def apply_chat_template(conversation: Any, **options: Any) -> Any:
        if not options.get("tokenize", True) or options.get("return_assistant_tokens_mask"):
            return render(conversation, **options)

        def text(escape: Escape) -> str:
            *earlier, last = conversation
            escaped = [*escape(earlier), escape(last, markers if last["role"] == "assistant" else ())]
            return str(render(escaped, **options | {"tokenize": False, "return_dict": False}))

        tokens = control.encode(text)
        return {"input_ids": tokens} if options.get("return_dict", True) else tokens

    tokenizer.apply_chat_template = apply_chat_template
    return tokenizer


def _conversation(record: Mapping[str, Any], objective: str) -> dict[str, Any]:
    columns = {"chosen": "response", "rejected": "rejected"} if objective == "dpo" else {"completion": "response"}
    answers = {name: [{"role": "assistant", "content": record[column]}] for name, column in columns.items()}
    return {"prompt": as_dicts([*history_of(record), Message("user", record["prompt"])]), **answers}
