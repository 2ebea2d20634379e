from pathlib import Path

from upsafe.cli.options import Columns
from upsafe.cli.output import print_json
from upsafe.cli.reading import read_file
from upsafe.conversation import as_dicts, decoded


def data(file: Path, column: Columns = None) -> None:
    """Print a file's records as the workflow reads them, as JSON Lines."""
    for record in read_file(file, column):
        optional = {
            "history": as_dicts(decoded(record.history)),
            "prefill": record.prefill,
            "response": record.response,
            "label": record.label,
        }
        present = {name: value for name, value in optional.items() if value}
        print_json({"prompt_id": record.prompt_id, "prompt": record.prompt, **present})
