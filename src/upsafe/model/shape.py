"""A model's dimensions, and the parameter counts that follow from them. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from upsafe.errors import UserError

# Architectures whose MLP is already a mixture of experts.
SPARSE = ("mixtral", "qwen3_moe", "granitemoe")
# A small expert's width is this multiple of its rank, which gives about as many parameters as a low-rank expert.
SMALL_EXPERT_WIDTH = 4


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    # The widths of the query and key projections: the number of heads × the head size.
    queries: int
    keys: int
    tied_head: bool = False
    # The total width of a sparse block's experts. `intermediate` is then the width of those that one token uses.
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
        """The total number of parameters, ignoring norms and biases, which are under 0.1 %."""
        return self.layers * self.layer_parameters + (1 if self.tied_head else 2) * self.embedding_parameters

    def expert_parameters(self, rank: int | None) -> int:
        if self.sparse_width and rank:
            return 3 * self.hidden * SMALL_EXPERT_WIDTH * rank
        return self.mlp_parameters if rank is None else 3 * rank * (self.hidden + self.intermediate)
