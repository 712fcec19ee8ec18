"""A stage-3 probe of one weight, beside a training forward and backward, on the dense model.

With MALLOC_MMAP_THRESHOLD_ set it measures memory, and otherwise time.
"""

import os

from .measuring import interleaved, memory_in_use, peak_memory, report, save
from .trainers import Trainer, start


def main() -> None:
    start()
    trainer = Trainer("ours 3", "dense")
    engine = trainer.engine

    def full_backward() -> None:
        engine.backward(trainer.loss())
        engine.zero_grad()

    def probe() -> None:
        with engine.probe("model.layers.4.self_attn.v_proj.weight"):
            engine.backward(trainer.loss())

    runs = {"full backward": full_backward, "probe": probe}
    if "MALLOC_MMAP_THRESHOLD_" in os.environ:
        rows = {name: {} for name in runs}
        for name, run in runs.items():
            for _ in range(2):
                run()
            engine._training.window.reducer.release_buffers()
            with peak_memory(rows[name], above=memory_in_use()):
                run()
    else:
        rows = interleaved(runs, rounds=15, title="probe")
    report("Probe: dense, stage 3", rows)
    save({"dense, stage 3": rows})


if __name__ == "__main__":
    main()
