"""Putting each bundle beside its model card, in a folder that is ready to share."""

from upsafe.files import copy, write_text
from upsafe.model.bundle import Bundle
from upsafe.progress import say
from upsafe.report.card import model_cards
from upsafe.stages.job import Job


def export_bundles(job: Job) -> None:
    for model, dial, text in model_cards(job.study, job.paths):
        bundle, card = Bundle.open(job.paths.bundle(model, dial.name)), job.paths.card(model, dial.name)
        # Copies: a link would share its date with the bundle, and an edit to it would reach the study.
        for file in bundle.files():
            copy(file, card.parent / file.relative_to(bundle.folder.absolute()))
        write_text(card, text)
        say(f"{job.label}: wrote {card.parent}")
