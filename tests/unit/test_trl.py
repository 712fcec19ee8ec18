"""Unmodified TRL after `patch()`, against the same run on stock DeepSpeed."""

import dataclasses
import functools
import json
import random

import deepspeed
import harness
import huggingface_hub
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import DEVICE, Setup, assert_close, assert_identical, assert_ours_ran, batch, rank, seeded, weights
from language_models import llama, tokenizer, tokens
from test_hugging_face import accelerated, lm_loss, patched, reset_frameworks, run_loop, trained_twin  # noqa: F401

import deepspeed_ext
from deepspeed_ext.integrations.transformers import StepHookCallback
from deepspeed_ext.runtime.engine import Engine

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow]
UPDATES = 3
one_layer = functools.partial(llama, num_hidden_layers=1)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports each trainer that it builds."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@dataclasses.dataclass
class Recipe:
    method: str
    setup: Setup
    lora: bool = False
    tied: bool = False
    options: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        flags = [name for name in ("lora", "tied") if getattr(self, name)]
        return "-".join([self.method, f"z{self.setup.stage}", *flags, *(f"{k}={v}" for k, v in self.options.items())])


def rows_for(method):
    draw = random.Random(0)

    def text():
        return "".join(f" {draw.randrange(2, 32)}" for _ in range(draw.randrange(2, 6)))

    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[method]
    return [{column: text() for column in columns} for _ in range(24)]


def large_numbers(completion_ids, **unused):
    return [sum(ids) / 32 for ids in completion_ids]


def make_trainer(recipe, folder, callbacks=(), ext=None, **options):
    """The models are loaded from a folder, and so on stage 3 under `zero.Init`."""
    import datasets  # slow to import, so not while the other tests are collected
    import trl

    reset_frameworks()
    model = seeded(lambda: one_layer(tie_word_embeddings=recipe.tied, pad_token_id=0, eos_token_id=1))
    model.save_pretrained(folder / "model", is_main_process=rank() == 0)
    if rank() == 0:
        datasets.Dataset.from_list(rows_for(recipe.method)).save_to_disk(folder / "rows")  # the ranks share its cache
    dist.barrier()
    rows = datasets.load_from_disk(folder / "rows")
    extras = {}
    if recipe.method == "GRPO":
        options = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, **options}
        extras = {"reward_funcs": large_numbers}
    arguments = getattr(trl, f"{recipe.method}Config")(
        str(folder),
        deepspeed=recipe.setup.config(ext=ext),
        use_cpu=DEVICE.type == "cpu",
        bf16=False,
        max_steps=UPDATES,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=recipe.setup.gas,
        max_grad_norm=recipe.setup.clip,
        optim="adamw_torch",
        adam_epsilon=1e-3,  # or Adam would blow up the rounding errors of tiny gradients
        learning_rate=0.01,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        **{"save_strategy": "no", **recipe.options, **options},
    )
    transformers.set_seed(0)
    return getattr(trl, f"{recipe.method}Trainer")(
        str(folder / "model"),
        args=arguments,
        train_dataset=rows,
        eval_dataset=rows.select(range(4)),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"]) if recipe.lora else None,
        callbacks=list(callbacks),
        **extras,
    )


def trained(trainer, **options):
    trainer.train(**options)
    harness._engines.append(trainer.model_wrapped)
    return trainer


def logged(trainer, key):
    return [float(entry[key]) for entry in trainer.state.log_history if key in entry]


def hooks_of(model):
    """Who has written each hook on each module."""
    return {
        name: sorted(hook.__module__ for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()])
        for name, module in model.named_modules()
    }


Z2, Z3 = Setup(2, gas=2, clip=0.5), Setup(3, gas=2, clip=0.5, persist_below=20)
PLAIN = [Recipe(method, setup) for method in ("SFT", "DPO", "GRPO") for setup in (Z2, Z3)]
VARIANTS = [
    Recipe("DPO", Z3.but(sync="step"), lora=True),
    Recipe("DPO", Z3, tied=True, options={"sync_ref_model": True, "ref_model_sync_steps": 1}),
    Recipe("DPO", Z3, options={"precompute_ref_log_probs": True}),  # which builds two engines on the model
    Recipe("GRPO", Z3, lora=True, tied=True, options={"ds3_gather_for_generation": False, "steps_per_generation": 1}),
]


def run_on_stock(recipe, folder):
    deepspeed_ext.unpatch()
    # Without this, DeepSpeed fails on tied embeddings. The results do not depend on it.
    options = {"ds3_gather_for_generation": True} if recipe.method == "GRPO" else {}
    trainer = trained(make_trainer(recipe, folder, **options))
    assert not isinstance(trainer.model_wrapped, Engine)
    results = weights(trainer.model_wrapped), trainer.evaluate()["eval_loss"]
    harness.destroy_engines()
    deepspeed_ext.patch()
    return trainer, *results


@pytest.mark.parametrize("recipe", PLAIN + VARIANTS, ids=str)
@pytest.mark.filterwarnings("error:deepspeed_ext")
def test_training_and_resuming_match_stock(recipe, shared_path):
    stock, expected, expected_evaluation = run_on_stock(recipe, shared_path / "stock")
    norms, path = [], shared_path / "grads.jsonl"

    def whole_norm(engine):
        norms.append(torch.cat([grad.flatten() for _, grad in engine.grads.items()]).norm().item())

    monitor = {"monitor": {"path": str(path), "select": "*.v_proj.*"}}
    saving = {"save_strategy": "steps", "save_steps": 2} if recipe in PLAIN else {}
    ours = trained(make_trainer(recipe, shared_path / "ours", [StepHookCallback(whole_norm)], monitor, **saving))
    assert_ours_ran(ours.model_wrapped)
    assert_close(result := weights(ours.model_wrapped), expected)
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), abs=1e-5)
    assert ours.evaluate()["eval_loss"] == pytest.approx(expected_evaluation, abs=1e-5)
    assert norms == pytest.approx(logged(stock, "grad_norm"), rel=1e-4) and len(norms) == UPDATES and min(norms) > 0
    if rank() == 0:
        recorded = [json.loads(line)["global_norm"] for line in path.read_text().splitlines()]
        assert recorded == logged(ours, "grads/global_norm") == pytest.approx(norms)
    harness.destroy_engines()

    if saving:
        resumed = make_trainer(recipe, shared_path / "resumed")
        trained(resumed, resume_from_checkpoint=str(shared_path / "ours" / "checkpoint-2"))
        assert_ours_ran(resumed.model_wrapped)
        assert_identical(weights(resumed.model_wrapped), result)


@pytest.mark.parametrize(
    ("setup", "gather"), [(Z3, True), (Z3.but(persist_below=300, sync="step", offload=True), False)], ids=str
)
def test_generation_sees_the_current_weights_and_leaves_our_hooks(setup, gather):
    from trl.models import unwrap_model_for_generation

    accelerator, model, optimizer, engine = accelerated(setup, one_layer)
    hooks, prompt = hooks_of(engine.module), tokens(batch(0))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for number in range(5):  # before and between the micro-batches of a window
        twin = trained_twin(setup, number // setup.gas, one_layer)
        with unwrap_model_for_generation(model, accelerator, gather) as unwrapped:
            assert (hooks_of(unwrapped) == hooks) != gather
            logits = unwrapped.generate(prompt, **options).logits
        assert_close(dict(enumerate(logits)), dict(enumerate(twin.model.generate(prompt, **options).logits)))
        assert hooks_of(engine.module) == hooks
        run_loop(accelerator, model, optimizer, [number])
    twin.backward(4, loss_of=lm_loss)
    twin.assert_grads(engine.grads.items())
    twin.assert_weights(engine)
    writers = {writer.partition(".")[0] for of_module in hooks.values() for writer in of_module}
    assert deepspeed_ext.__name__ in writers and deepspeed.__name__ not in writers
