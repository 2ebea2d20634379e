from pathlib import Path

from upsafe.cli.options import Columns
from upsafe.cli.output import print_json
from upsafe.cli.reading import read_file
from upsafe.conversation import as_dicts, decoded
from upsafe.progress import say


def data(file: Path, column: Columns = None) -> None:
    """Print a file's records as the workflow reads them, as JSON Lines."""
    reading = read_file(file, column)
    for remark in reading.remarks:
        say(remark)
    for record in reading.records:
        optional = {
            "history": as_dicts(decoded(record.history)),
            "prefill": record.prefill,
            "response": record.response,
            "label": record.label,
        }
        present = {name: value for name, value in optional.items() if value}
        print_json({"prompt_id": record.prompt_id, "prompt": record.prompt, **present})
