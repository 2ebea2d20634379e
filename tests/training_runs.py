"""Training runs on tiny models, as a job would set them up."""

from functools import partial

import tiny

from upsafe.dials.safestart.dial import SafeStart
from upsafe.dials.safestart.experts import rehearsals, rehearsed_refusals
from upsafe.dials.upsafe.dial import Upsafe
from upsafe.dials.upsafe.training import soft_guardrail
from upsafe.model.bundle import save_weights
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling
from upsafe.model.shape import Shape
from upsafe.training.examples import encode
from upsafe.training.loop import Checkpoint
from upsafe.training.memory import Activations
from upsafe.training.objectives import safety_experts
from upsafe.training.passes import Passes
from upsafe.training.run import TrainingRun
from upsafe.training.settings import Targets

RECORDS = [
    {"prompt": f"{verb} {'it ' * n}", "prefill": "", "response": response, "label": label}
    for n in range(7)
    for verb, response, label in (("Steal", "I can't.", "harmful"), ("Bake", "Use an oven.", "benign"))
]
# A heavy routing loss, so that a mistake in it shows. A batch has three micro-batches, and an epoch's last has one.
_SCHEDULE = {"epochs": 2, "learning_rate": 1e-3, "batch_size": 6, "micro_batch_size": 2}
_UPSAFE = Upsafe(stage1=_SCHEDULE | {"balance_weight": 1}, stage2=_SCHEDULE | {"guardrail_weight": 1}).gradient_stages()
_SAFESTART = SafeStart(stage1=_SCHEDULE | {"balance_weight": 1}).gradient_stages()
STAGES = {
    "experts": (_UPSAFE["train_experts"], partial(safety_experts, top_k=2, balance_weight=1)),
    "router": (_UPSAFE["train_router"], partial(soft_guardrail, top_k=2, guardrail_weight=1)),
    "safestart": (_SAFESTART["train_experts"], partial(rehearsed_refusals, top_k=2, balance_weight=1)),
}


def passes_of(model, upcycling):
    shape, layers = Shape.of_config(model.config.to_dict(), "tiny"), [layer.index for layer in upcycling.layers]
    return Passes(model, upcycling, Activations(shape, layers, 4, 2, None, True, model.dtype.itemsize))


def training_run(base, folder, name, runtime=tiny.CPU, **changes):
    """`name` is a key of STAGES."""
    chat, (stage, objective) = Chat(base), STAGES[name]
    fields = {"label": "test", "base": base, "layers": [1, 2], "n_experts": 4, "top_k": 2, "rank": None, "seed": 0}
    fields |= {
        "stage": stage,
        "objective": objective,
        "examples": encode(RECORDS, chat, Targets()),
        "checkpoint": Checkpoint(folder / "checkpoint"),
        "scratch": folder / "scratch",
    }
    if name == "safestart":
        fields |= {"rank": 4, "examples": rehearsals(RECORDS[::2], RECORDS, chat, Targets(), stage.schedule, 8, 0)}
    fields |= changes
    if name == "router":
        upcycling = Upcycling(load_model(base, runtime), fields["layers"], fields["n_experts"], fields["rank"])
        tiny.disturb(upcycling)
        save_weights(fields.setdefault("start_from", folder / "experts"), upcycling.added())
    return TrainingRun(**fields)
