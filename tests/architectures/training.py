"""One architecture's two updates: in one plain process, and on a rank at stage 3."""

import copy
import datetime
import os
import random

import batches
import deepspeed
import numpy
import tiny
import torch
import transformers
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import deepspeed_ext

RANKS, STEPS, RATE, TOLERANCE = 2, 2, 0.05, 0.02
CONFIG = {
    "train_micro_batch_size_per_gpu": batches.ROWS,
    "gradient_clipping": 1.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
        # Scaled to the width as Trainer does for "auto", and released after each use, as a large model's weights are.
        "stage3_param_persistence_threshold": 10 * tiny.WIDTH,
        "stage3_prefetch_bucket_size": int(0.9 * tiny.WIDTH**2),
        "reduce_bucket_size": 16 * tiny.WIDTH**2,
        "stage3_max_reuse_distance": 0,
    },
}


def seed(step=0, rank=0):
    for set_seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
        set_seed(1 + step * RANKS + rank)


def load(class_name, folder, frozen=()):
    """`from_pretrained` keeps what the constructor has frozen at stage 3, but not in a plain process."""
    seed()
    model = getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32).train()
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model


def train_alone(model, data):
    """Returns the losses by step and rank. Each rank has a replica, because forward may write buffers."""
    replicas = [model, *(copy.deepcopy(model) for _ in range(RANKS - 1))]
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step, of_step in enumerate(data):
        for rank, (replica, batch) in enumerate(zip(replicas, of_step, strict=True)):
            seed(step, rank)
            loss = batches.loss_of(replica(**copy.deepcopy(batch)))
            (loss / RANKS).backward()
            losses.append(loss.item())
        alike = list(zip(*(replica.parameters() for replica in replicas), strict=True))
        for params in alike:
            grads = [param.grad for param in params if param.grad is not None]
            params[0].grad = sum(grads) if grads else None
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True) > 0, "no gradient"
        optimizer.step()
        for first, *others in alike:
            for param in (first, *others):
                param.data, param.grad = first.data.clone(), None
    return torch.tensor(losses).view(-1, RANKS)


def accepted_batches(model):
    errors = []
    for draw in batches.makers(model):
        try:
            with torch.no_grad():
                model(**draw())
            return [[draw() for _ in range(RANKS)] for _ in range(STEPS)]
        except Exception as error:
            print(f"A batch was refused: {error!r:.200}")
            errors.append(error)
    raise errors[0] if errors else ValueError("it takes no text, image or sound")


def prepare(class_names, folder):
    """Saves a tiny model, batches for it, and what one process makes of them. Returns a description."""
    errors = []
    for class_name in class_names:
        for build in tiny.models(class_name):
            try:
                model = build()
                data = accepted_batches(model)
                model.save_pretrained(folder / "start")
                frozen = [name for name, param in model.named_parameters() if not param.requires_grad]
                model = load(class_name, folder / "start", frozen)
                start = copy.deepcopy(model.state_dict())
                losses = train_alone(model, data)
                model.save_pretrained(folder / "alone")
                end = load(class_name, folder / "alone").state_dict()
            except Exception as error:
                errors.append(error)
                continue
            torch.save((class_name, data, losses, start, end), folder / "expected.pt")
            return {"class": class_name, "inputs": list(data[0][0]), "experts": any("expert" in key for key in end)}
    raise errors[0]


def train_on_rank(model, data, rank):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(CONFIG))
    losses = []
    for step, of_step in enumerate(data):
        seed(step, rank)
        loss = batches.loss_of(engine(**of_step[rank]))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return engine, torch.tensor(losses)


def assert_trained_to(actual, start, end):
    """Compares the updates, with a floor for those that are all rounding noise. Batch norm amplifies that to 1%."""
    updates = {
        key: (end[key].double() - start[key].double()).abs().nan_to_num().max() for key in end if end[key].numel()
    }
    floor = 0.005 * min(max(updates.values()), RATE)
    for key, update in updates.items():
        tolerance = float(TOLERANCE * max(update, floor))
        torch.testing.assert_close(actual[key], end[key], rtol=1e-6, atol=tolerance, msg=lambda m, k=key: f"{k}: {m}")


def check_on_rank(ours, rank, port, folder, report):
    """Raises unless this rank gets one process's results. `report` is told of each phase."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    class_name, data, expected_losses, start, end = torch.load(folder / "expected.pt")
    deepspeed.init_distributed("gloo", timeout=datetime.timedelta(seconds=40))
    if ours:
        deepspeed_ext.patch()
    report("loading")
    stage_3 = HfDeepSpeedConfig(copy.deepcopy(CONFIG))
    model = load(class_name, folder / "start")
    assert any(hasattr(param, "ds_id") for param in model.parameters())
    report("training")
    engine, losses = train_on_rank(model, data, rank)
    assert type(engine).__module__.startswith("deepspeed_ext") == ours
    report("losses")
    torch.testing.assert_close(losses, expected_losses[:, rank], rtol=1e-4, atol=1e-5)
    report("saving")
    # Trainer's way, and for us also that of one process.
    ways = {"trainer": {"state_dict": engine._zero3_consolidated_16bit_state_dict()}} | ({"plain": {}} if ours else {})
    saved = {folder / f"{'ours' if ours else 'deepspeed'}-{way}": options for way, options in ways.items()}
    for path, options in saved.items() if rank == 0 else ():
        model.save_pretrained(path, **options)
    torch.distributed.barrier()
    del stage_3
    report("weights")
    for path in saved if rank == 0 else ():
        assert_trained_to(load(class_name, path).state_dict(), start, end)
