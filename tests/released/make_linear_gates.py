"""Writes an archive of format 4 bundles with linear gates, and of which requests that release's code touches with them.

Run it with that release's source and tests, in a folder where the first release's archive is unpacked:
`PYTHONPATH=CLONE/src:CLONE/tests python make_linear_gates.py ARCHIVE`.
"""

import json
import random
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import tiny

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.bundle import Bundle
from upsafe.model.sharing import save_for_sharing

# Each bundle's window and watch share.
SETTINGS = ((1, 0.0), (4, 0.0), (2, 0.5), (3, 1.0))
TAUS = (0, 0.15, 0.3, 0.6, 0.9, 1)
DECODING = Decoding(max_new_tokens=10)


def main(archive):
    draws, base, folders = random.Random(0), Path("model"), ["bundles/2", "bundles/3"]
    for seed, (window, watch_share) in enumerate(SETTINGS):
        own = tiny.save_safestart_bundle(Path(f"own/{seed}"), base, window, watch_share, rank=2, seed=seed)
        folders.append(f"linear/window-{window}")
        save_for_sharing(own, Path(folders[-1]), certificate=tiny.certificate(0.3))

    def text(longest):
        return "".join(draws.choices("abcdefgh ?", k=draws.randint(1, longest)))

    asked = [(text(30), text(6) if row % 3 == 0 else "") for row in range(40)]
    # Every second answer is sampled.
    requests = [Request(*each, seed=row, temperature=row % 2) for row, each in enumerate(asked)]
    touched, keys = {}, {}
    for folder in folders:
        bundle = Bundle.open(Path(folder))
        backend = TransformersBackend(bundle.base_folder(base), tiny.CPU, DECODING, bundle)
        by_tau = (backend.generate([replace(each, tau=tau) for each in requests]) for tau in TAUS)
        touched[folder] = ["".join(str(int(each.engaged_tokens > 0)) for each in answers) for answers in by_tau]
        keys[folder] = bundle.key
    decisions = {"asked": asked, "taus": TAUS, "touched": touched, "keys": keys}
    Path("linear/decisions.json").write_text(json.dumps(decisions))
    with tarfile.open(archive, "w:xz") as packed:
        packed.add("linear")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
