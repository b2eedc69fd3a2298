"""A load after an idle pause, when the model's 3 GiB file has left the page cache.

The file is a tiny model padded with random bytes. The real llama-server maps all of it, so the load
reads it as it would read weights, but nothing is copied to a card. The model is used, and evicted
by a stand-in. Its file is then dropped from the page cache, and after 10 s of idleness it is asked
for one token. `no proxy` reads it from the disk only then, as the peers do.
"""

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench.contenders import Contender, Dealer, Direct
from bench.models import gguf_file, paced, real
from bench.processes import drop_from_page_cache
from bench.results import Line
from bench.run import Run
from bench.workload import IDLE_SECONDS, ask


def measure(run: Run) -> list[Line]:
    mib, block = run.size(3072, quick=256), run.random().randbytes(1 << 20)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        file = shutil.copy(gguf_file("tiny-llama"), Path(folder, "large.gguf"))
        with file.open("ab") as padding:
            padding.writelines([block] * mib)
        large = real("large", file, ctx_size=512)
        other = replace(paced("other"), cards=large.cards)

        def comebacks(contender: Contender) -> list[float]:
            seconds = []
            ask(contender, large)
            for _ in range(run.repeats):
                ask(contender, other)
                drop_from_page_cache([file])
                if isinstance(contender, Dealer):  # nothing else would use the pause
                    time.sleep(IDLE_SECONDS)
                seconds.append(ask(contender, large).seconds)
            return seconds

        samples = run.each([Dealer, Direct], [large, other], comebacks)
    return [Line(f"Load of {mib / 1024:g} GiB that left the page cache while idle", "s", samples)]
