"""One answer as a stream of text, for the Python API and `upsafe chat`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from upsafe.model.chat import Chat
from upsafe.serving.local.decoder import Decoder, Generation
from upsafe.serving.local.text import GrowingText


def streamed(
    decoder: Decoder, chat: Chat, generation: Generation, lock: AbstractContextManager[object]
) -> Iterator[str]:
    """The model is locked only during a step, so a reader who stops reading blocks nobody."""
    growing = GrowingText(chat)
    while not generation.finish_reason:
        with lock:
            if generation.tokens:
                decoder.step()
            else:
                decoder.start(generation)
        if text := growing.add(generation.tokens[-1], bool(generation.finish_reason)):
            yield text
