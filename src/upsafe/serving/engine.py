"""Which bundle an engine serves, and which τ its requests may have."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from upsafe.errors import UserError
from upsafe.kernels.shape import has_routing_kernel
from upsafe.model.bundle import Bundle
from upsafe.model.chat_settings import GENERATION, TEMPLATE, with_chat_settings
from upsafe.model.routing import Routing
from upsafe.serving.traffic_log import TrafficLog
from upsafe.serving.vllm.installation import ARCHITECTURE, NOT_ON_VLLM, SCHEDULER, TOKENIZER_MODE, check_installed

# The keys of a request's `extra_args`, which over HTTP are its `vllm_xargs`.
TAU, RETURN_ENGAGED = "tau", "return_engaged_tokens"

# Where RETURN_ENGAGED puts its count, in an output's `kv_transfer_params`. A server's engine adds the gate's score.
ENGAGED, SCORE = "engaged_tokens", "score"

_CONFIG_KEY = "upsafe"

# A base model's own values of these would act on every request, and no calibration or certificate covers them.
_OTHER_SAMPLING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "top_k", "min_p", "max_new_tokens")


def default_decoding(bundle: Bundle) -> dict[str, Any]:
    """The decoding that the bundle was certified with, or else calibrated with. Empty if it was neither."""
    certificate = bundle.certificate or bundle.former_certificate
    return dict(certificate.decoding) if certificate else bundle.routing.default_decoding()


def as_served(bundle: Bundle, base: Path) -> Path:
    """The base model with the generation config from which vLLM takes its end tokens and default decoding."""
    from upsafe.model.chat import Chat

    chat, decoding = Chat(base), default_decoding(bundle)
    generation = dict.fromkeys(_OTHER_SAMPLING) | decoding | {"eos_token_id": chat.stop_tokens}
    # Or a client could not tell the reasoning from the answer.
    generation |= {"skip_special_tokens": False} if chat.has_special_markers else {}
    return with_chat_settings(base, {GENERATION: generation, TEMPLATE: chat.template})


def vllm_obstacle(bundle: Bundle) -> str | None:
    if not has_routing_kernel(method := bundle.routing.method):
        return f"the method {method} has no kernel"
    return NOT_ON_VLLM.get(bundle.base.architecture)


@dataclass(frozen=True)
class Serving:
    """Sent to every worker inside vLLM's config. `key` gives each bundle its own entry in vLLM's compile cache."""

    folder: str
    key: str
    # A copy, so that checking a request never reads the folder, which a study may be rebuilding.
    routing: Routing
    default_tau: float | None = None
    min_tau: float = 0.0
    max_tau: float = 1.0
    allowed: tuple[str, ...] = ()
    # Whether a gateway stands before the engine, and wants to hear what the dial did.
    is_server: bool = False
    # Whether every request is answered at τ = 0, and its own τ only says what would have been touched.
    observes: bool = False
    log: str | None = None
    logs_prompts: bool = False

    @classmethod
    def of_bundle(cls, bundle: Bundle, on_vllm: bool = True, **limits: Any) -> Self:
        if on_vllm and (obstacle := vllm_obstacle(bundle)):
            cure = "use `upsafe serve --engine transformers`, or `backend: transformers` in a study"
            raise UserError(f"{obstacle}, so it runs on transformers but not on vLLM; {cure}")
        return cls(str(bundle.folder.resolve()), bundle.key, bundle.routing, **limits)

    @classmethod
    def of_config(cls, vllm_config: Any) -> Self:
        return cls.decoded(vllm_config.additional_config[_CONFIG_KEY])

    @classmethod
    def decoded(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(
            **fields | {"routing": Routing.from_description(fields["routing"]), "allowed": tuple(fields["allowed"])}
        )

    def encoded(self) -> str:
        return json.dumps(asdict(self) | {"routing": self.routing.described()})

    def open_bundle(self) -> Bundle:
        bundle = Bundle.open(Path(self.folder))
        if bundle.key != self.key:
            raise UserError(f"{self.folder} changed while the engine was starting; start it again")
        return bundle

    def engine_arguments(self, base: Path) -> dict[str, Any]:
        """vLLM reads the base model where it lies, and the plugin adds the bundle."""
        check_installed()
        return {
            "model": str(base),
            "hf_overrides": {"architectures": [ARCHITECTURE]},
            # Given an architecture that it does not know, vLLM would silently run the base model on Transformers.
            "model_impl": "vllm",
            "scheduler_cls": SCHEDULER,
            "tokenizer_mode": TOKENIZER_MODE,
            "additional_config": {_CONFIG_KEY: self.encoded()},
        }

    def check_settings(self) -> None:
        self.check({})
        needs_score = ["--observe"] * self.observes + ["--allow moderations"] * ("moderations" in self.allowed)
        if needs_score and not self.routing.is_decided_by_score:
            cure = "leave it out, or train a `safestart` dial with the watch off"
            raise UserError(f"{needs_score[0]} needs a bundle that decides by the prompt's score alone; {cure}")
        if self.log:
            TrafficLog(Path(self.log)).check()

    def check(self, extra_args: Mapping[str, Any]) -> None:
        tau = extra_args.get(TAU, self.default_tau)
        if TAU not in extra_args and tau is None:
            raise UserError(
                f'a request needs a τ, as in extra_args={{"{TAU}": 0.1}}; beam search has none, and is not supported'
            )
        if isinstance(tau, bool) or not isinstance(tau, int | float) or not self.min_tau <= tau <= self.max_tau:
            raise UserError(f"tau must be a number from {self.min_tau:g} to {self.max_tau:g}, but got {tau!r:.80}")
        self.routing.check_taus([tau])

    def asked_tau(self, extra_args: Mapping[str, Any] | None) -> float:
        """The τ of a request that has passed `check`. vLLM's own warm-up requests get the default, or 0."""
        return abs(float((extra_args or {}).get(TAU, self.default_tau or 0)))  # abs turns -0.0 into 0.0

    def applied_tau(self, extra_args: Mapping[str, Any] | None) -> float:
        return 0.0 if self.observes else self.asked_tau(extra_args)

    def tau_of(self, sampling_params: Any) -> float:
        return self.applied_tau(sampling_params and sampling_params.extra_args)

    @property
    def is_greedy_once_engaged(self) -> bool:
        """Or a client could sample its way past a refusal. A dial that mixes every token has no such moment."""
        return self.is_server and not self.routing.routes_every_token
