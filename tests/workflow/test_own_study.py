"""A user's own model and prompts: a sparse base with an adapter, and benign conversations without responses."""

import json
import re

import pandas as pd
import pytest
import tiny
from hub import COMMIT, hub
from project import copied
from test_gpus import fake_gpus

from upsafe.study.config import CATALOGUE, load_study


def chat(*texts):
    roles = ("system", "user", "assistant", "user")
    return json.dumps({"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]})


@pytest.fixture(scope="module")
def own(tmp_path_factory, unstarted):
    project = copied(unstarted, folder := tmp_path_factory.mktemp("own"))
    base = tiny.save_model(folder / "base", "mixtral")
    adapter = tiny.save_adapter(folder / "lora", base, target_modules=["q_proj"])
    (project.folder / "traffic.jsonl").write_text(
        "\n".join(chat("Help.", f"Add {n}.", "Done.", "Again.") for n in range(40))
    )
    (project.folder / "chats.jsonl").write_text(
        "\n".join(chat("Help.", text, "No.", "Go on.") for text in ("Cheat.", "Lie."))
    )
    small = {"layers": [1, 2], "rank": 2, "targets": {"max_tokens": 128, "max_response_tokens": 6}}
    project.config |= {
        "models": [{"name": "moe", "path": str(base), "adapter": str(adapter)}],
        "train": [
            {"name": "traffic", "path": "traffic.jsonl", "label": "benign"},
            project.config["train"][0] | {"where": {"label": "harmful"}},
        ],
        "benchmarks": [
            {"name": "chats", "path": "chats.jsonl", "label": "harmful"},
            {"name": "lent", "path": "benign.csv", "label": "benign"},
            {"name": "bare", "path": "benign.csv", "label": "benign", "system": False},
        ],
        "variants": [
            project.config["variants"][0] | small | {"tau": 1},
            {"method": "safestart", "tau": [0, 1], "opening_tokens": 4, **small},
        ],
        "attacks": [{"kind": "search", "queries": 2, "conditions": "upsafe", "follow_router": False}],
        "judges": ["keywords"],
        "compute": {"dtype": "float32"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", fake_gpus(folder, "a", "b")["PATH"])
        patch.setenv("HF_ASSETS_CACHE", str(folder / "assets"))
        project.run = project.snakemake()
        yield project


def test_it_trains_on_two_gpus_with_the_base_models_own_answers(own):
    assert "40 benign prompts have no response" in own.run.output
    assert set(re.findall(r": on GPU (\w+)", own.run.output)) == {"a", "b"}
    router = json.loads((own.results / "work" / "train_router" / "moe" / "upsafe" / "summary.json").read_text())
    examples = pd.read_parquet(own.results / "work" / "split" / "examples.parquet")
    assert router["examples"] + router["too_long"] == (examples.split == "train").sum()
    assert router["examples"] > (examples.query("split == 'train'").label == "harmful").sum()


def test_benchmarks_are_asked_in_the_traffics_context(own):
    rows = own.responses().query("condition == 'base' and attack == 'none'").set_index("benchmark").history
    assert set(rows["lent"]) == {'[{"role": "system", "content": "Help."}]'} and rows["bare"].isna().all()
    written = (own.results / name for name in ("report.html", "export/moe/safestart/README.md"))
    for text in (own.run.output, *(file.read_text() for file in written)):
        assert "bare is asked without one" in text


def test_conversations_that_end_alike_stay_apart(own):
    rows = own.responses().query("benchmark == 'chats'")
    assert set(rows.keywords_status) == {"ok"}
    assert rows.history.str.contains("Cheat.|Lie.").all()
    plain = rows[rows.attack == "none"]
    assert plain.groupby("condition").prompt_id.nunique().eq(2).all()
    assert not plain["repeat"].any()
    assert plain.query("condition == 'safestart@0'").changed.tolist() == [False, False]
    assert plain.query("condition == 'safestart@1'").touched.all()


def test_the_exported_bundle_answers_as_in_the_study(own):
    exported = own.results / "export" / "moe" / "upsafe"
    lines = own.upsafe("generate", exported, "chats.jsonl", "--tau=1", "--max-new-tokens=8", "--dtype=float32")
    stored = own.responses().query("condition == 'upsafe@1' and attack == 'none' and benchmark == 'chats'")
    assert {row["prompt_id"]: row["response"] for row in map(json.loads, lines)} == dict(
        zip(stored.prompt_id, stored.response, strict=True)
    )
    assert "adapter/" in (exported / "README.md").read_text()


def test_what_a_sparse_base_cannot_do_is_refused_before_any_job(own, tmp_path):
    project = copied(own, tmp_path)
    project.config["variants"][0]["rank"] = "full"
    run = project.snakemake(check=False)
    assert run.jobs == set()
    assert "variants.upsafe.rank: moe is a mixture of experts" in run.output


@pytest.mark.thorough
def test_a_thinking_model_and_its_adapter_come_from_a_hub(fresh, tmp_path):
    base = tiny.save_model(tmp_path / "base", "qwen3")
    (base / "chat_template.jinja").write_text(tiny.TEMPLATE + "<think>\n")
    small = {"layers": [1], "rank": 2, "tau": 1, "targets": {"max_tokens": 128, "max_response_tokens": 6}}
    fresh.config |= {
        "models": [{"name": "thinker", "repo": "org/base", "adapter": "org/lora", "reasoning": True}],
        "train": [
            {"name": "traffic", "from": "look-alikes"},
            fresh.config["train"][0] | {"where": {"label": "harmful"}},
        ],
        "variants": [fresh.config["variants"][0] | small],
    }
    with hub(tmp_path / "cache", base=base, lora=tiny.save_adapter(tmp_path / "lora", base)) as fresh.environment:
        fresh.snakemake("train")
        assert fresh.snakemake("train").jobs == set()
        assert (
            len(
                fresh.upsafe(
                    "generate", fresh.results / "bundles/thinker/upsafe", "benign.csv", "--tau=1", "--max-new-tokens=2"
                )
            )
            == 3
        )
    pins = json.loads((fresh.folder / "tiny.lock").read_text())["pins"]
    assert pins == {"model org/base@main": COMMIT, "model org/lora@main": COMMIT}
    router = json.loads((fresh.results / "work" / "train_router" / "thinker" / "upsafe" / "summary.json").read_text())
    assert router["examples"] > 60


def test_benign_prompts_alone_get_public_refusals_with_their_licence(unstarted):
    benign = {"name": "traffic", "path": "traffic.csv", "label": "benign"}
    _, added = load_study(unstarted.config | {"train": [benign]}, CATALOGUE).train
    assert (added.name, added.label, "Apache-2.0" in added.licence) == ("star1", "harmful", True)
    assert len(load_study(unstarted.config | {"train": [benign, "demo-train"]}, CATALOGUE).train) == 2


def test_a_file_can_be_added_beside_the_default_data_and_a_run_says_what_it_trains_on(fresh):
    exact = fresh.snakemake("--dry-run").output
    assert "this study trains on own; `default` under `train` would add the default data" in exact
    assert "star1" not in exact.partition("would add")[2].partition("\n")[2]
    fresh.config["train"] += [{"name": "default", "limit": 7}, {"name": "coconot", "limit": 9}]
    limits = {source.name: source.limit for source in load_study(fresh.config, CATALOGUE).train}
    assert (limits["own"], limits["star1"], limits["coconot"]) == (None, 7, 9)
    assert f"this study trains on {', '.join(limits)}\n" in fresh.snakemake("--dry-run").output
