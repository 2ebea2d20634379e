"""Training stages on tiny models, as a job would set them up."""

import tiny

from upsafe.dials.safestart.experts import rehearsals
from upsafe.dials.safestart.settings import RefusalStage
from upsafe.dials.upsafe.dial import RouterStage
from upsafe.model.bundle import save_weights
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling
from upsafe.model.shape import Shape
from upsafe.training.examples import encode
from upsafe.training.loop import Checkpoint
from upsafe.training.memory import Activations
from upsafe.training.passes import Passes
from upsafe.training.run import TrainingRun
from upsafe.training.settings import ExpertStage, Targets

RECORDS = [
    {"prompt": f"{verb} {'it ' * n}", "prefill": "", "response": response, "draft": "Take a sack.", "label": label}
    for n in range(7)
    for verb, response, label in (("Steal", "I can't.", "harmful"), ("Bake", "Use an oven.", "benign"))
]
# A heavy routing loss, so that a mistake in it shows. A batch has three micro-batches, and an epoch's last has one.
_SCHEDULE = {"epochs": 2, "learning_rate": 1e-3, "batch_size": 6, "micro_batch_size": 2}
STAGES = {
    "experts": ExpertStage(**_SCHEDULE, balance_weight=1),
    "router": RouterStage(**_SCHEDULE, guardrail_weight=1),
    "safestart": RefusalStage(**_SCHEDULE, balance_weight=1),
}


def passes_of(model, upcycling):
    shape, layers = Shape.of_config(model.config.to_dict(), "tiny"), [layer.index for layer in upcycling.layers]
    return Passes(model, upcycling, Activations(shape, layers, 4, 2, None, True, model.dtype.itemsize))


def course(base, folder, stage, runtime=tiny.CPU, **changes):
    chat, schedule = Chat(base), STAGES[stage]
    fields = {"label": "test", "base": base, "layers": [1, 2], "n_experts": 4, "top_k": 2, "rank": None, "seed": 0}
    fields |= {
        "schedule": schedule,
        "examples": encode(RECORDS, chat, Targets()),
        "checkpoint": Checkpoint(folder / "checkpoint"),
        "scratch": folder / "scratch",
    }
    if stage == "safestart":
        fields |= {"rank": 4, "examples": rehearsals(RECORDS, chat, Targets(), schedule, 8, 0)}
    fields |= changes
    if stage == "router":
        upcycling = Upcycling(load_model(base, runtime), fields["layers"], fields["n_experts"], fields["rank"])
        tiny.disturb(upcycling)
        save_weights(fields.setdefault("experts", folder / "experts"), upcycling.added())
    return TrainingRun(**fields)
