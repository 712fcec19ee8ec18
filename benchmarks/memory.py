"""Peak memory of a step per rank, model and optimizer included. Needs MALLOC_MMAP_THRESHOLD_ on a CPU."""

import ctypes

from .measuring import memory_in_use, peak_memory, report, save
from .step import ENGINES
from .trainers import Trainer, start


def main() -> None:
    start()
    for name in ("ours 3", "FSDP2", "stock 2"):  # so that code and libraries are loaded before anything is counted
        trainer = Trainer(name, "lora")
        trainer.step()
        trainer.destroy()
    results = {}
    for kind in ("dense", "lora"):
        rows = results[kind] = {name: {} for name in ENGINES}
        for name in ENGINES:
            memory_in_use()
            ctypes.CDLL(None).malloc_trim(0)
            before = memory_in_use()
            trainer = Trainer(name, kind)
            for _ in range(4):  # the schedule settles
                trainer.step()
            ctypes.CDLL(None).malloc_trim(0)
            with peak_memory(rows[name], above=before):
                trainer.step()
            trainer.destroy()
        report(f"Memory: {kind}", rows)
    save(results)


if __name__ == "__main__":
    main()
