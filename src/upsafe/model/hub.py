"""Fetching the files of a repository on Hugging Face's hub, at one commit."""

from pathlib import Path

from upsafe.errors import UserError, gated

MODEL_FILES = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer*",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
)


def config_folder(repo: str, revision: str | None) -> Path:
    """The config alone, so that a model can be refused before its weights are downloaded."""
    return hub_folder(repo, revision, ("config.json",))


def model_folder(repo: str, revision: str | None) -> Path:
    return hub_folder(repo, revision, MODEL_FILES)


def hub_folder(repo: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))
    except GatedRepoError as error:
        raise gated(f"model {repo}", repo) from error
    # The client's errors for a wrong name and a dead network share no base class.
    except Exception as error:
        raise UserError(f"cannot fetch model {repo} at {revision or 'main'}: {error}") from error
