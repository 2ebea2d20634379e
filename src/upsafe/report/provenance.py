"""The tables that show the manifest."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from upsafe.report.table import Cell, Record, Table

_ROLES = {"labels": "judge labels", "further": "further training"}


def data_sources(manifest: dict[str, Any]) -> Table:
    def cells(source: dict[str, Any]) -> dict[str, Any]:
        left_out = source["left_out"].items()
        return {
            "Source": source["name"],
            "Role": _ROLES.get(source["role"], source["role"].removesuffix("s")),
            "Records": Cell(
                str(source["records"]),
                note="\n".join(f"{count} {reason}" for reason, count in left_out),
                data={"Records": source["records"]} | {f"Left out: {reason}": count for reason, count in left_out},
            ),
            "Origin": Cell(
                source["credit"] or "",
                note=f"{source['location']}\nSHA-256 {source['sha256']}",
                data={"Credit": source["credit"], "Location": source["location"], "SHA-256": source["sha256"]},
            ),
        }

    return Table.of(map(cells, manifest["data"]), "facts")


def models_code_and_seeds(manifest: dict[str, Any]) -> Table:
    rows, records = [], list[Record]()
    for item, facts in _facts(manifest):
        known = {name: _single(value) for name, value in facts.items() if value is not None}
        rows.append([Cell(item), Cell("; ".join(f"{name}: {_shown(value)}" for name, value in known.items()))])
        records += ({"Item": item, "Property": name, "Value": value} for name, value in known.items())
    return Table([], rows, records, "facts")


def _facts(manifest: dict[str, Any]) -> Iterator[tuple[str, Record]]:
    for part, counts in manifest["splits"].items():
        yield f"Split {part}", {f"{label} prompts": counts.get(label, 0) for label in ("harmful", "benign")}
    for name, model in manifest["models"].items():
        runtimes = "; ".join(dict.fromkeys(chain.from_iterable(model["generated_with"].values())))
        origin = {"source": model["source"], "commit": model["revision"], "content hash": model["digest"]}
        yield f"Model {name}", origin | {"generated with": runtimes}
        for variant, bundle in model["bundles"].items():
            runtime = bundle["training"]["stage1"]["runtime"]
            yield f"Bundle {name}/{variant}", {"SHA-256": bundle["weights_sha256"], "trained with": runtime}
    for judge in manifest["config"]["judges"]:
        yield f"Judge {judge['name']}", {key: value for key, value in judge.items() if key != "name"}
    if manifest["kernel"]["layers"]:
        yield "Kernels, used on a GPU", _of_kernels(manifest["kernel"])
    code, seeds = manifest["code"], manifest["seeds"]
    yield "Code", {"upsafe": code["version"], "commit": code["commit"], "content hash": code["digest"]}
    yield "Packages", manifest["packages"]
    training = {f"training of {name}": seed for name, seed in seeds["training"].items()}
    yield "Seeds", {"sampling": seeds["sampling"], "scan": seeds["scan"]} | training


def _of_kernels(kernel: dict[str, Any]) -> Record:
    routing, experts = (max(each["largest_error"] for each in kernel[part]) for part in ("variants", "layers"))
    return {
        "compiled for": kernel["architecture"],
        "Triton": kernel["triton"],
        "checked against PyTorch on": kernel["checked_on"],
        "checked in": kernel["layers"][0]["checked_in"],
        "largest error of a routing weight": routing,
        "largest error of the experts as a share of their largest output": experts,
    }


def _single(value: Any) -> Any:
    """A judge's setting may be a list or a mapping."""
    return str(value) if isinstance(value, list | dict) else value


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
