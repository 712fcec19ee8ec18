"""Real checkpoints at stage 3, with default settings, give one process's losses. It runs on ranks, and downloads."""

import copy
import datetime
import sys

import deepspeed
import pytest
import torch
import transformers
from harness import DEVICE, rank, world_size
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import deepspeed_ext

STEPS, RATE = 4, 1e-4
CONFIG = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}
PAIRS = [("The house is small.", "Das Haus ist klein."), ("I am reading a book.", "Ich lese ein Buch.")]


def translation(name, number):
    english, german = PAIRS[number % len(PAIRS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(f"Translate to German: {english}", text_target=german, return_tensors="pt"))


def transcription(name, number):
    processor = transformers.AutoProcessor.from_pretrained(name)
    chirp = (torch.linspace(0, 1, 16000).square() * 2000 * (1 + number)).sin().numpy()
    return dict(processor(audio=chirp, sampling_rate=16000, text=PAIRS[number % len(PAIRS)][0], return_tensors="pt"))


@pytest.fixture(autouse=True)
def patched():
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it serves inference only, and builds slowly
    deepspeed.init_distributed(timeout=datetime.timedelta(minutes=5))
    deepspeed_ext.patch()
    yield
    deepspeed_ext.unpatch()


def loss_of(model, batch, step, on_rank):
    torch.manual_seed(step * world_size() + on_rank)  # for dropout
    return model(**{key: value.to(DEVICE) for key, value in batch.items()}).loss


def losses_of_one_process(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE), torch.zeros(STEPS, len(batches))
    for step in range(STEPS):
        for number, batch in enumerate(batches):
            loss = loss_of(model, batch, step, number)
            (loss / len(batches)).backward()
            losses[step, number] = loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize(
    ("name", "auto_class", "make_batch"),
    [
        ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, translation),
        ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq, transcription),
    ],
    ids=["flan-t5", "whisper"],
)
def test_the_losses_are_those_of_one_process(name, auto_class, make_batch):
    batches = [make_batch(name, number) for number in range(world_size())]
    stage_3 = HfDeepSpeedConfig(copy.deepcopy(CONFIG))
    model = auto_class.from_pretrained(name, dtype=torch.float32).train()
    del stage_3
    assert all(hasattr(param, "ds_id") for param in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(CONFIG))
    losses = torch.zeros(STEPS, world_size(), device=DEVICE)
    for step in range(STEPS):
        loss = loss_of(engine, batches[rank()], step, rank())
        engine.backward(loss)
        assert engine.grads.norms()
        engine.step()
        losses[step, rank()] = loss.item()
    torch.distributed.all_reduce(losses)
    frozen = {key for key, param in model.named_parameters() if not param.requires_grad}
    engine.destroy()

    if rank() == 0:
        plain = auto_class.from_pretrained(name, dtype=torch.float32).train().to(DEVICE)
        for key in frozen:  # which `from_pretrained` thaws in a plain process
            plain.get_parameter(key).requires_grad_(False)
        expected = losses_of_one_process(plain, batches)
        print(f"\n{name}\n  stage 3:     {losses.mean(1).tolist()}\n  one process: {expected.mean(1).tolist()}")
        torch.testing.assert_close(losses.cpu(), expected, rtol=1e-3, atol=0)
