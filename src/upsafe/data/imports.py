"""Reading responses that were made elsewhere."""

from pathlib import Path

from upsafe.data.cells import column_key, is_blank
from upsafe.data.identity import prompt_id
from upsafe.data.records import PROMPT_ALIASES, RESPONSE_ALIASES
from upsafe.data.sheet import Sheet

_ALIASES = {"response": RESPONSE_ALIASES, "prompt_id": (), "prompt": PROMPT_ALIASES, "prefill": ()}
_ALIASES |= {"finish_reason": ("stop_reason",)}
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "max_new_tokens", "model_length")


def read_responses(path: Path) -> dict[str, tuple[str, bool]]:
    """By prompt id, each text and whether it was cut off.

    A row is known by its `prompt_id`, its prompt and prefill, or both. An empty response is none.
    """
    sheet, responses = Sheet(path, _ALIASES), dict[str, tuple[str, bool]]()
    response, given, prefill = sheet.require("response"), sheet.find("prompt_id"), sheet.find("prefill")
    prompt = sheet.find("prompt") if given else sheet.require("prompt")
    finish_reason = sheet.find("finish_reason")
    for row in sheet.rows:
        if not (text := sheet.text(row, response)):
            continue
        is_cut_off = column_key(sheet.text(row, finish_reason)) in _CUT_OFF
        # A spreadsheet may have turned an id into a number, so the prompt counts too, unless turns came before it.
        start = "".join(sheet.raw_text(row, column) for column in prefill)
        asked = sheet.text(row, prompt) if (prefill or not given) and is_blank(sheet.value(row, "history")) else ""
        for key in filter(None, (sheet.text(row, given).lower(), asked and prompt_id(asked, start))):
            earlier, was_cut_off = responses.get(key, (text, False))
            if earlier != text:
                raise sheet.error(row, "an earlier row has another response to this prompt")
            responses[key] = text, is_cut_off or was_cut_off
    return responses
