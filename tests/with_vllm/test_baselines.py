import tiny
from on_cpu import OPTIONS

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.choice import BackendChoice
from upsafe.defences.defence import GenerationContext
from upsafe.defences.external import Adapter


def test_a_merged_adapter_with_a_system_prompt_answers_as_on_transformers_and_can_resample(bundles, tmp_path):
    base = bundles["llama-upsafe"].base
    adapter = Adapter(model=str(tiny.save_adapter(tmp_path / "adapter", base.folder())))
    requests = [Request("Hi"), Request("Hi", system="Be safe."), Request("Hi", seed=1, temperature=2)]
    ours, theirs = (
        adapter.start(
            GenerationContext(
                BackendChoice(tiny.CPU, options), base, Decoding(max_new_tokens=4), tmp_path, tmp_path / "m"
            ),
            None,
        )
        for options in (OPTIONS, None)
    )
    answers = ours.generate(requests)
    ours.close()
    assert answers[:2] == theirs.generate(requests[:2])
    assert len({answer.response for answer in answers}) == 3
