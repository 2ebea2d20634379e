import json

from upsafe.cli.options import ConfigFile
from upsafe.conversation import as_dicts, history_of
from upsafe.study.paths import DEFAULT_CONFIG


def export(config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Print a study's prompts as JSON Lines, to answer them elsewhere and bring them back with `method: imported`."""
    from upsafe.stages.pinning import source_reader
    from upsafe.stages.rows import fixed_rows
    from upsafe.study.lock import Lock
    from upsafe.study.project import open_study

    study = open_study(config_file, None)
    lock = Lock.beside(config_file, study)
    for row in fixed_rows(study, study.conditions[0], source_reader(study, lock)):
        before = {"history": as_dicts(history_of(row))} if row.get("history") else {}
        print(json.dumps({key: row[key] for key in ("prompt_id", "prompt", "prefill")} | before))
    lock.save()
