"""The whole layout under Trainer, and with experts, tensor parallelism and pipelines."""

import pytest
import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import PipelineModule
from harness import Batch, Setup, assert_identical, initialize, master_weights, rank, seeded, train
from language_models import llama
from optimizers import collection, lamb
from test_hugging_face import engine_of, lm_loss, make_trainer, patched  # noqa: F401  (a fixture)
from test_model_parallel import WithExperts, layers, pipeline_batches, squared_error
from whole_layout import WHOLE, slow, whole_of

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.integrations.transformers import StepHookCallback


class Follower:
    """Steps a plain optimizer on this rank's part of the model, with the gradients that the engine has."""

    def __init__(self, weights, make_optimizer):
        self.params = {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()}
        self.optimizer, self.steps = make_optimizer(self.params), 0

    def __call__(self, engine):
        for name, grad in engine.grads.items():
            self.params[name].grad = grad.float().clone()
        self.optimizer.step()
        self.steps += 1

    def assert_weights(self, engine):
        assert self.steps == whole_of(engine).steps > 0
        assert_identical(master_weights(engine), {name: param.detach() for name, param in self.params.items()})


def follow(engine, make_optimizer):
    follower = Follower(master_weights(engine), lambda params: make_optimizer(params.values()))
    engine.register_step_hook(follower)
    return follower


def trainers_adafactor(params):
    from transformers.optimization import Adafactor

    return Adafactor(params.values(), lr=0.1, scale_parameter=False, relative_step=False)


def trainers_galore(params):
    from galore_torch import GaLoreAdamW

    projected = {"params": [param for name, param in params.items() if "mlp" in name]}
    projected |= {"rank": 4, "update_proj_gap": 2, "scale": 0.25, "proj_type": "std"}
    rest = {"params": [param for name, param in params.items() if "mlp" not in name]}
    return GaLoreAdamW([rest, projected], lr=0.1, no_deprecation_warning=True)


GALORE = {"optim": "galore_adamw", "optim_target_modules": ["mlp"], "optim_args": "rank=4, update_proj_gap=2"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "arguments", "make"),
    [
        (2, {"optim": "adafactor"}, trainers_adafactor),
        slow(3, GALORE, trainers_galore),
        slow(3, {"optim": "adafactor"}, trainers_adafactor),
        slow(1, GALORE, trainers_galore),
    ],
    ids=["z2-adafactor", "z3-galore", "z3-adafactor", "z1-galore"],
)
def test_trainer_and_resuming(stage, arguments, make, shared_path):
    def trainer_for(steps):
        callbacks, saving = [StepHookCallback(follower)], {"save_strategy": "steps", "save_steps": 2}
        return make_trainer(
            Setup(stage, gas=2), model, shared_path, steps, callbacks, stage == 3, **saving, **arguments
        )

    def model(build=lambda make: make()):
        return build(llama)

    follower = Follower({name: param.detach() for name, param in seeded(llama).named_parameters()}, make)
    trainer_for(2).train()
    (trainer := trainer_for(3)).train(resume_from_checkpoint=True)
    follower.assert_weights(engine_of(trainer.model))


def moe_engine(setup, make, **config):
    model = seeded(WithExperts)
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    return initialize(model=model, optimizer=make(groups), config=setup.config(**config))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("setup", [Setup(2, bucket=20), slow(Setup(1))], ids=str)
def test_experts(setup, shared_path):
    engine = moe_engine(setup, collection().Lamb)
    follower = follow(engine, collection().Lamb)
    follower.assert_weights(train(engine, 2))
    engine.save_checkpoint(shared_path)
    (resumed := moe_engine(setup, collection().Lamb)).load_checkpoint(shared_path)
    resumed.register_step_hook(follower)
    follower.assert_weights(train(resumed, 2, start=2))


@pytest.mark.ranks(2)
def test_coupling_over_a_split_model_is_refused_unless_slices_are_asked_for():
    for ext in ({}, WHOLE):
        with pytest.raises(DeepSpeedExtError, match=r"Prodigy couples its parameters, .* expert parallelism"):
            moe_engine(Setup(2), collection().Prodigy, ext=ext)
    assert whole_of(train(moe_engine(Setup(2), collection().Prodigy, ext={"optimizer_layout": "flat"}), 1)) is None


@pytest.mark.slow
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("stage", [2, 3])
def test_tensor_parallelism_steps_each_ranks_slices(stage, caplog):
    engine = Setup(stage, bucket=2000).engine(llama, lamb, tensor_parallel={"autotp_size": 2})
    assert caplog.text.count("those are each rank's slices") == (rank() == 0)
    follower = follow(engine, lamb)
    for number in range(2):
        engine.backward(lm_loss(engine, Batch((number, rank() // 2))))
        engine.step()
    follower.assert_weights(engine)


@pytest.mark.slow
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("setup", [Setup(1, gas=2), Setup(0, "bf16", gas=2)], ids=str)
def test_pipelines(setup):
    options = {"partition_method": "uniform", "seed_layers": True, "seed_fn": torch.manual_seed}
    model = PipelineModule(layers(), num_stages=2, loss_fn=squared_error, **options)
    engine = initialize(model=model, optimizer=lamb(model.parameters()), config=setup.config())
    follower = follow(engine, lamb)
    for update in range(2):
        engine.train_batch(pipeline_batches(setup, update, engine.grid.get_data_parallel_id()))
    follower.assert_weights(engine)
