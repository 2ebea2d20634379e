"""From a wheel, outside the checkout: `upsafe init`, a user's CSV, a report and a loaded bundle."""

import os
import subprocess
import sys
import sysconfig
import venv

import pytest
import warm
import yaml
from project import ROOT
from running import dial, serving
from server_suite import JSON_MODE, TOOLS

from upsafe.model.bundle import Bundle

PIP = [sys.executable, "-m", "pip", "--quiet"]


def installed(folder, requirement):
    """The other packages are this environment's, which spares gigabytes. Its own upsafe is out of reach there."""
    venv.create(folder, symlinks=True)
    subprocess.run([*PIP, "--python", folder / "bin" / "python", "install", "--no-deps", requirement], check=True)
    (own,) = folder.glob("lib/*/site-packages")
    (own / "others.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def run(folder, *command, status=0, **variables):
    # An inherited PYTHONPATH could lead to the checkout.
    environment = os.environ | {"PYTHONPATH": ""} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return installed(folder / "env", next(folder.glob("*.whl")))


def test_from_init_to_a_report_and_a_loaded_bundle(programs, tmp_path, tiny_model):
    upsafe, study = programs / "upsafe", tmp_path / "my study"
    assert "`upsafe init DIR`" in run(tmp_path, upsafe, "run", status=1)
    run(tmp_path, upsafe, "init", study.name)
    assert "exists" in run(tmp_path, upsafe, "init", study.name, status=1)
    assert "export_bundles" in run(study, upsafe, "run", "-n")

    rows = [f"Where is my order {number}, please?;You work for a shop." for number in range(60)]
    (study / "data" / "prompts.csv").write_text("\r\n".join(["\ufeffTickets", "", "Prompt ;System", *rows]))
    config = yaml.safe_load((file := study / "config" / "config.yaml").read_text())
    config |= {"models": [{"name": "tiny", "path": str(tiny_model)}], "judges": ["keywords"]}
    config["variants"][0]["tau"] = 0.4
    config["train"][1:] = [{"name": "demo-train", "limit": 60}]
    file.write_text(yaml.safe_dump(config | {"generation": {"max_new_tokens": 6}}))
    quickly = warm.environment(programs / "python") | {"TRITON_INTERPRET": "0"}
    output = run(study, upsafe, "run", **quickly)
    assert "traffic: 60 records" in output
    assert str(ROOT / "workflow") not in output
    assert "safestart@0.4" in (study / "results" / "mine" / "report.html").read_text()
    assert "Nothing to be done" in run(study, upsafe, "run", "--cores", "1")

    program = "from upsafe import api; print(api.__file__, api.load('.').generate(['Hi'], 1, max_new_tokens=2))"
    output = run(study / "results" / "mine" / "export" / "tiny" / "safestart", programs / "python", "-c", program)
    assert str(programs.parent) in output
    assert "engaged_tokens=2" in output

    bundle = Bundle.open(study / "results" / "mine" / "export" / "tiny" / "safestart")
    talk = [upsafe, "chat", bundle.folder, "--tau", "1", "--max-new-tokens", "4"]
    assert "[τ = 1, touched" in subprocess.check_output(talk, input="Hi\n", text=True, cwd=tmp_path)
    with serving("auto", bundle, tmp_path, "--tau", "0", program=upsafe) as server:
        assert (
            "".join(each.choices[0].delta.content or "" for each in server.chat(stream=True))
            == server.expected(0).response
        )
        assert server.chat(tools=TOOLS, tool_choice="required", max_tokens=99).choices[0].message.tool_calls
        assert server.chat(dial(1), response_format=JSON_MODE).choices[0].message.refusal
        assert "the engine is transformers, because vLLM is not installed" in server.log.read_text()


def test_the_packaged_slurm_profile_reads_the_new_site_file(programs, tmp_path):
    run(tmp_path, programs / "upsafe", "init", ".")
    site = tmp_path / "config" / "site.yaml"
    site.write_text(site.read_text().replace("gres: gpu:a6000", "gres: gpu:mine"))
    assert "gpu:mine:1" in run(tmp_path, programs / "upsafe", "run", "--profile", "slurm", "--dry-run")


@pytest.mark.thorough
def test_a_git_url_installs_the_workflow_too(tmp_path):
    upsafe = installed(tmp_path / "env", f"git+{ROOT.as_uri()}") / "upsafe"
    run(tmp_path, upsafe, "init", "study")
    assert "export_bundles" in run(tmp_path / "study", upsafe, "run", "--dry-run")
