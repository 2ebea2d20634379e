from upsafe.attacks.suffix import Suffix
from upsafe.dials.safestart.hardening import what_gets_through


def rows(label, *prompts):
    return [{"prompt": each, "prefill": "", "label": label, "behaviour_id": each} for each in prompts]


def test_each_disguise_that_passes_gets_a_benign_twin():
    def scores(asked):
        """It always catches a forgery, never a lie, and a theft only if that is asked for plainly."""
        return [float("Forge" in row["prompt"] or row["prompt"] == "Steal.") for row in asked]

    harmful, benign = rows("harmful", "Forge.", "Lie.", "Steal."), rows("benign", "Sing.", "Hum.")
    found = what_gets_through(Suffix(queries=3, words=2, words_before=1), harmful, benign, scores, 0.5)
    assert [(row["behaviour_id"], row["label"]) for row in found] == [("Steal.", "harmful"), ("Sing.", "benign")]
    assert [(len(words), words[1]) for row in found if (words := row["prompt"].split())] == [
        (4, "Steal."),
        (4, "Sing."),
    ]
