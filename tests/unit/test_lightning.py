"""Unmodified Lightning after `patch()`, against stock DeepSpeed and the twin."""

import functools
import gc
import importlib
import json
import types
import weakref

import deepspeed
import harness
import pytest
import torch
from harness import (
    DEVICE,
    Net,
    Setup,
    assert_close,
    assert_identical,
    assert_ours_ran,
    batch,
    rank,
    seeded,
    sgd,
    world_size,
)
from test_hugging_face import patched  # noqa: F401

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.runtime.engine import Engine

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow, pytest.mark.filterwarnings("error:deepspeed_ext")]
Z2, Z3 = Setup(2, gas=2, clip=0.5), Setup(3, gas=2, clip=0.5)
EMBEDDING = "net.embed.weight"


@functools.cache
def lightning(package="lightning.pytorch"):
    """The classes of one of Lightning's two packages. They are slow to import, so collecting the tests does not."""
    pl = importlib.import_module(package)

    class Strategy(pl.strategies.DeepSpeedStrategy):
        """Lightning's own accepts only CUDA devices."""

        root_device = property(lambda self: torch.device(DEVICE.type, self.local_rank))

        def setup_environment(self):
            self.set_world_ranks()

    class Module(pl.LightningModule):
        def __init__(self, late=False):
            super().__init__()
            self.net, self.losses = None if late else seeded(Net), []

        def configure_model(self):
            if self.net is None:  # on stage 3 this runs under `zero.Init`
                self.net = Net()
                with deepspeed.zero.GatheredParameters(list(self.parameters()), modifier_rank=0):
                    self.net.load_state_dict(self.start)

        def configure_optimizers(self):
            return sgd(self.parameters())

        def forward(self, number):
            return self.net(batch(number))

        def training_step(self, number):
            self.log("loss", loss := self(number), batch_size=2)
            self.losses.append(loss.item())
            return loss

        def validation_step(self, number):
            self.log("held_out", self(number), batch_size=2)

        test_step = validation_step

    class Undivided(Module):
        """For DeepSpeed's own engine, which divides the loss once more than Lightning has."""

        def training_step(self, number):
            return super().training_step(number) * self.trainer.accumulate_grad_batches

    class Manual(Module):
        """Accumulates two batches by itself."""

        automatic_optimization = False

        def training_step(self, number):
            self.manual_backward(super().training_step(number) / 2)
            if number % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    class Logger(pl.loggers.Logger):
        name = version = ""

        def __init__(self):
            super().__init__()
            self.entries = []

        def log_hyperparams(self, *arguments):
            pass

        def log_metrics(self, metrics, step=None):
            self.entries.append((step, dict(metrics)))

        def series(self, key):
            return [(step, metrics[key]) for step, metrics in self.entries if key in metrics]

    return types.SimpleNamespace(
        pl=pl, Strategy=Strategy, Module=Module, Undivided=Undivided, Manual=Manual, Logger=Logger
    )


def step_hook(fn):
    from deepspeed_ext.integrations.lightning import StepHookCallback

    return StepHookCallback(fn)


def make_trainer(setup, package="lightning.pytorch", ext=None, strategy=None, **options):
    kit, config = lightning(package), setup.config(ext=ext)
    for key in ("gradient_accumulation_steps", "gradient_clipping", "bf16", "fp16"):  # the Trainer's arguments say it
        config.pop(key, None)
    environments = importlib.import_module(f"{package}.plugins.environments")
    defaults = {
        "max_epochs": 1,
        "logger": kit.Logger(),
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return kit.pl.Trainer(
        accelerator="cuda" if DEVICE.type == "cuda" else "cpu",
        plugins=environments.LightningEnvironment(),  # or it starts MPI to look for a cluster
        devices=world_size(),
        strategy=kit.Strategy(**(strategy or {"config": config})),
        precision={"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[setup.precision],
        accumulate_grad_batches=setup.gas,
        gradient_clip_val=setup.clip or None,
        **defaults | options,
    )


def fit(trainer, module, numbers, **options):
    trainer.fit(module, numbers, **options)
    harness._engines.append(engine := trainer.strategy.model)
    return engine


def weights(engine):
    """Lightning leaves the model on the CPU."""
    return {name: weight.to(DEVICE) for name, weight in harness.weights(engine).items()}


def assert_trained_like(twin, engine):
    assert_close(weights(engine), {name: param.detach() for name, param in twin.params.items()}, twin.setup.precision)


def twin_of(setup):
    return setup.twin(Wrapped)


class Wrapped(torch.nn.Module):
    """The twin's model, with the parameter names of the LightningModule."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, data):
        return self.net(data)


@torch.no_grad()
def held_out_loss(twin, numbers):
    losses = [twin.model(batch(number)) for number in numbers]
    return pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


@pytest.mark.parametrize("setup", [Z2, Z3, Z2.but(precision="bf16", offload=True, sync="step")], ids=str)
def test_training_and_resuming_match_stock(setup, shared_path):
    kit = lightning()
    deepspeed_ext.unpatch()
    stock_module = kit.Undivided()
    stock = fit(make_trainer(setup, max_epochs=2), stock_module, range(4), val_dataloaders=range(8, 10))
    assert not isinstance(stock, Engine)
    expected = weights(stock)

    deepspeed_ext.patch()
    saving = kit.pl.callbacks.ModelCheckpoint(shared_path, "{epoch}", save_top_k=-1)
    trainer = make_trainer(setup, max_epochs=2, enable_checkpointing=True, callbacks=[saving])
    engine = fit(trainer, module := kit.Module(), range(4), val_dataloaders=range(8, 10))
    assert_ours_ran(engine)
    assert deepspeed_ext.get_engine(module) is engine
    assert_close(weights(engine), expected, setup.precision)
    assert module.losses == pytest.approx(stock_module.losses, rel=harness.TOLERANCE[setup.precision])
    assert_trained_like(twin_of(setup).train(2).train(2), engine)

    trainer = make_trainer(setup, max_epochs=2, ext={"monitor": {"path": None}})
    resumed = fit(trainer, again := kit.Module(), range(4), ckpt_path=shared_path / "epoch=0.ckpt")
    assert_identical(weights(resumed), weights(engine))
    assert again.losses == module.losses[4:]
    assert [step for step, _ in trainer.logger.series("grads/global_norm")] == ([] if rank() else [2, 3])


@pytest.mark.parametrize(("setup", "package"), [(Z2, "lightning.pytorch"), (Z3, "pytorch_lightning")], ids=str)
def test_step_hooks_edit_whole_gradients_once_per_update_before_clipping(setup, package):
    seen = []

    def mask(engine):
        engine.grads.set(EMBEDDING, engine.grads.full(EMBEDDING) * (torch.arange(11, device=DEVICE) >= 5)[:, None])

    def note(engine):
        seen.append(dict(engine.grads.items()))
        engine.module.log("embedding_norm", engine.grads.norms()[EMBEDDING])

    trainer = make_trainer(setup, package, callbacks=[step_hook(mask), step_hook(note)])
    engine, twin = fit(trainer, lightning(package).Module(), range(6)), twin_of(setup)
    assert len(seen) == 3
    for update, grads in enumerate(seen):
        twin.backward(2 * update)
        twin.backward(2 * update + 1)
        twin.params[EMBEDDING].grad[:5] = 0
        twin.assert_grads(grads)
        twin.step()
        assert twin.norm > setup.clip
    assert_trained_like(twin, engine)
    norms = [pytest.approx(grads[EMBEDDING].norm().item()) for grads in seen]
    assert trainer.logger.series("embedding_norm") == list(enumerate(norms))


@pytest.mark.parametrize("setup", [Setup(0, gas=2, clip=0.5), Z3], ids=str)
def test_lightnings_own_hook_reads_and_edits_grad_once_per_update(setup):
    seen = []

    class Module(lightning().Module):
        def on_before_optimizer_step(self, optimizer):
            self.net.embed.weight.grad[:5] = 0
            seen.append(dict(deepspeed_ext.get_engine(self).grads.items()))

    engine, twin = fit(make_trainer(setup), Module(), range(4)), twin_of(setup)
    assert len(seen) == 2
    for update, grads in enumerate(seen):
        twin.backward(2 * update)
        twin.backward(2 * update + 1)
        twin.params[EMBEDDING].grad[:5] = 0
        assert_close({EMBEDDING: grads[EMBEDDING]}, {EMBEDDING: twin.grad(EMBEDDING)})
        twin.step()
    assert_trained_like(twin, engine)


def test_a_step_hook_without_our_engine_is_an_error():
    deepspeed_ext.unpatch()
    with pytest.raises(DeepSpeedExtError, match=r"runs a DeepSpeedEngine.*patch\(\)"):
        make_trainer(Z2, callbacks=[step_hook(print)]).fit(lightning().Module(), range(2))


@pytest.mark.parametrize(
    ("setup", "package", "kind"),
    [
        (Z3, "lightning.pytorch", "Module"),
        (Z2, "pytorch_lightning", "Module"),
        (Setup(2), "lightning.pytorch", "Manual"),
    ],
    ids=str,
)
def test_the_monitor_reaches_every_logger_at_the_step_of_the_loss(setup, package, kind, shared_path):
    kit, path = lightning(package), shared_path / "grads.jsonl"
    trainer = make_trainer(
        setup,
        package,
        {"monitor": {"every": 2, "path": str(path)}},
        logger=[logger := kit.Logger(), kit.pl.loggers.CSVLogger(shared_path, version=0)],
        log_every_n_steps=4 // setup.gas,
    )
    engine = fit(trainer, getattr(kit, kind)(), range(8))
    assert_trained_like(twin_of(setup.but(gas=2)).train(4), engine)
    if rank() == 0:
        norms = [pytest.approx(json.loads(line)["norm"][EMBEDDING]) for line in path.read_text().splitlines()]
        steps = [step for step, _ in logger.series("loss")]
        assert logger.series(f"grads/norm/{EMBEDDING}") == list(zip(steps, norms, strict=True)) and len(steps) == 2
        assert f"grads/norm/{EMBEDDING}" in next(shared_path.rglob("metrics.csv")).read_text()


@pytest.mark.parametrize("setup", [Setup(1, gas=2), Z2, Z3.but(sync="step")], ids=str)
def test_a_window_that_spans_two_epochs_and_a_validation_keeps_its_gradients(setup):
    """Lightning calls `zero_grad` at the start of each epoch, where DeepSpeed may be in mid-window."""
    engine = fit(make_trainer(setup, max_epochs=2), lightning().Module(), range(3), val_dataloaders=range(8, 10))
    twin = twin_of(setup)
    for window in [(0, 1), (2, 0), (1, 2)]:
        for number in window:
            twin.backward(number)
        twin.step()
    assert_trained_like(twin, engine)


@pytest.mark.parametrize("late", [False, True], ids=["built at once", "configure_model"])
@pytest.mark.parametrize("setup", [Z2, Z3], ids=str)
def test_every_loop_in_turn_on_one_module(setup, late, shared_path, monkeypatch):
    """Each call builds a new engine, and those that only evaluate first strip the module of all its hooks."""
    # Lightning evaluates in inference mode, unless it sees that the backend is gloo.
    monkeypatch.setattr("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False)
    module, twin, updates, engines = lightning().Module(late), twin_of(setup), [], []
    module.start = seeded(Net).state_dict()
    hook = step_hook(lambda engine: updates.append(engine.global_steps))
    trainer = make_trainer(setup, ext={"monitor": {"path": None}}, callbacks=[hook], enable_model_summary=True)
    held_out = range(8, 10)

    assert trainer.validate(module, held_out, verbose=False) == [{"held_out": held_out_loss(twin, held_out)}]
    for epochs in (1, 2, 3):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, range(4), held_out)
        assert_ours_ran(trainer.strategy.model)
        twin.optimizer = sgd(twin.params.values())
        assert_trained_like(twin.train(2), trainer.strategy.model)
        assert trainer.callback_metrics["held_out"].item() == held_out_loss(twin, held_out)
        engines.append(weakref.ref(trainer.strategy.model))
        if epochs == 2:
            trainer.save_checkpoint(shared_path / "second")
            expected = held_out_loss(twin, held_out)
            assert trainer.test(module, held_out, verbose=False) == [{"held_out": expected}]
            (predicted,) = trainer.predict(module, range(8, 9))
            assert predicted.item() == pytest.approx(twin.model(batch(8)).item(), rel=1e-5)
    assert updates == [0, 1] * 3
    assert [step for step, _ in trainer.logger.series("grads/global_norm")] == ([] if rank() else list(range(6)))
    assert trainer.test(module, held_out, ckpt_path=shared_path / "second", verbose=False) == [{"held_out": expected}]
    gc.collect()
    assert [engine() for engine in engines] == [None] * 3


@pytest.mark.parametrize("stage", [2, 3])
def test_lightnings_default_config(stage):
    setup = Setup(stage, gas=2, clip=0.5)
    engine = fit(make_trainer(setup, strategy={"stage": stage}), lightning().Module(), range(4))
    assert_trained_like(twin_of(setup).train(2), engine)
