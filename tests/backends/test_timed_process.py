import multiprocessing

import tiny

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.choice import BackendChoice
from upsafe.defences.defence import BASE, GenerationContext
from upsafe.steps.timed_process import TimedProcess


def test_unloading_ends_the_process_and_the_next_reading_starts_another(tiny_bundle, tmp_path):
    means = GenerationContext(
        BackendChoice(tiny.CPU, None), tiny_bundle.base, Decoding(max_new_tokens=2), tmp_path, tmp_path
    )
    process, others = TimedProcess(BASE, means, {"base": None}, [Request("Hi")]), set(multiprocessing.active_children())
    started = set()
    for _ in range(2):
        assert process.read("base", "speed").prompts == 1
        started |= set(multiprocessing.active_children()) - others
        process.unload()
        assert not any(each.is_alive() for each in started)
    assert len(started) == 2
