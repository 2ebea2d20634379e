"""A model's dimensions, from which its size follows. Importing this needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from upsafe.errors import UserError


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

    @classmethod
    def of_config(cls, config: Mapping[str, Any], name: str) -> Self:
        try:
            hidden, heads = config["hidden_size"], config["num_attention_heads"]
            head_size = config.get("head_dim") or hidden // heads
            return cls(
                config["num_hidden_layers"],
                hidden,
                config["intermediate_size"],
                config["vocab_size"],
                heads * head_size,
                (config.get("num_key_value_heads") or heads) * head_size,
                bool(config.get("tie_word_embeddings")),
            )
        except KeyError as error:
            raise UserError(f"the config.json of model {name} has no {error}") from error

    @property
    def mlp_parameters(self) -> int:
        return 3 * self.hidden * self.intermediate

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
        return self.mlp_parameters if rank is None else 3 * rank * (self.hidden + self.intermediate)
