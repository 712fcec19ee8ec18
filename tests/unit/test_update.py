"""The update: clipping, and which parameters it steps."""

import pytest
import torch
from harness import EACH_STORAGE, batch


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
def test_the_programs_clipping_is_seen_by_reads_and_by_the_update(setup):
    engine, twin = setup.engine(), setup.twin()
    for number, reads in enumerate([False, True]):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        norm = engine._training.updater.clip_norm(0.05)
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(twin.params.values(), 0.05).item(), rel=1e-2)
        if reads:
            twin.assert_grads(engine.grads.items())
        engine.step(), twin.step()
    twin.assert_weights(engine)
