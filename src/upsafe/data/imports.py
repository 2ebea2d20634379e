"""Reading responses that were made elsewhere."""

from pathlib import Path

from upsafe.data.cells import is_blank
from upsafe.data.identity import prompt_id
from upsafe.data.records import PROMPT_ALIASES, RESPONSE_ALIASES
from upsafe.data.sheet import Sheet

_ALIASES = {"response": RESPONSE_ALIASES, "prompt_id": (), "prompt": PROMPT_ALIASES, "prefill": ()}


def read_responses(path: Path) -> dict[str, str]:
    """By prompt id. A row is known by its `prompt_id`, its prompt and prefill, or both. An empty response is none."""
    sheet, responses = Sheet(path, _ALIASES), dict[str, str]()
    response, given, prefill = sheet.require("response"), sheet.find("prompt_id"), sheet.find("prefill")
    prompt = sheet.find("prompt") if given else sheet.require("prompt")
    for row in sheet.rows:
        if not (text := sheet.text(row, response)):
            continue
        # A spreadsheet may have turned an id into a number, so the prompt counts too, unless turns came before it.
        start = "".join(sheet.raw_text(row, column) for column in prefill)
        asked = sheet.text(row, prompt) if (prefill or not given) and is_blank(sheet.value(row, "history")) else ""
        for key in filter(None, (sheet.text(row, given).lower(), asked and prompt_id(asked, start))):
            if responses.setdefault(key, text) != text:
                raise sheet.error(row, "an earlier row has another response to this prompt")
    return responses
