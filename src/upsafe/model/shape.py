"""A model's dimensions, from which its size follows. Importing this needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from upsafe.errors import UserError

# Architectures whose MLP is already a mixture of experts.
SPARSE = ("mixtral", "qwen3_moe")
# A small expert is this many times its rank wide, which gives it about the parameters of a low-rank one.
SMALL_EXPERT_WIDTH = 4


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    # The widths of the queries and of the keys: heads × their size.
    queries: int
    keys: int
    tied_head: bool = False
    # Of all a sparse block's experts together. `intermediate` is then of those that one token uses.
    sparse_width: int = 0

    @classmethod
    def of_config(cls, config: Mapping[str, Any], name: str) -> Self:
        try:
            hidden, heads = config["hidden_size"], config["num_attention_heads"]
            head_size = config.get("head_dim") or hidden // heads
            width, used, n_experts = config["intermediate_size"], 1, 0
            if config.get("model_type") in SPARSE:
                width, used = config.get("moe_intermediate_size", width), config["num_experts_per_tok"]
                n_experts = config.get("num_experts") or config["num_local_experts"]
            return cls(
                config["num_hidden_layers"],
                hidden,
                used * width,
                config["vocab_size"],
                heads * head_size,
                (config.get("num_key_value_heads") or heads) * head_size,
                bool(config.get("tie_word_embeddings")),
                n_experts * width,
            )
        except KeyError as error:
            raise UserError(f"the config.json of model {name} has no {error}") from error

    @property
    def mlp_parameters(self) -> int:
        return 3 * self.hidden * (self.sparse_width or self.intermediate)

    @property
    def layer_parameters(self) -> int:
        return self.mlp_parameters + 2 * self.hidden * (self.queries + self.keys)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        """Without norms and biases, which are under a thousandth."""
        return self.layers * self.layer_parameters + (1 if self.tied_head else 2) * self.embedding_parameters

    def expert_parameters(self, rank: int | None) -> int:
        if self.sparse_width and rank:
            return 3 * self.hidden * SMALL_EXPERT_WIDTH * rank
        return self.mlp_parameters if rank is None else 3 * rank * (self.hidden + self.intermediate)
