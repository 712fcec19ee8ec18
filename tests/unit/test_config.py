"""A config as people save it gives the clean file's result, or a message that names the key."""

import json
import warnings

import deepspeed
import pytest
from config_files import CLEAN, SAVED_AS
from harness import Net, assert_identical, batch, initialize, rank, seeded, train, weights

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.compat import names as compat

pytestmark = pytest.mark.ranks(2)


def start(config):
    return initialize(model=seeded(Net), config=config)


@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=[] if v == "quoted" else pytest.mark.slow) for v in SAVED_AS]
)
def test_files_as_people_save_them(variant, tmp_path):
    (path := tmp_path / f"{rank()}.json").write_bytes(SAVED_AS[variant])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "deepspeed_ext")
        engine = start(path)
    assert json.loads(json.dumps(engine.config)) == CLEAN
    assert_identical(weights(train(engine, 1)), weights(train(start(CLEAN), 1)))


WRONG = {
    r'"gradient_accumulation_steps" is "auto"': {"gradient_accumulation_steps": "auto"},
    r'"optimizer\.params\.lr" is "auto"': {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}},
    r"\"gradient_clipping\" must be a number, not '1,5'": {"gradient_clipping": "1,5"},
    r'"gradient_clipping" is null': {"gradient_clipping": None},
    r"\"deepspeed_ext\.snyc\". Did you mean 'sync'": {"deepspeed_ext": {"snyc": "step"}},
    r'"deepspeed_ext\.sync" must be "backward" or "step", not .auto': {"deepspeed_ext": {"sync": "auto"}},
    r'"deepspeed_ext\.call_timeout" must be a positive': {"deepspeed_ext": {"call_timeout": 0}},
    r'"deepspeed_ext\.monitor\.every" must be a whole': {"deepspeed_ext": {"monitor": {"every": 0.5}}},
    r"\"deepspeed_ext\.monitor\.paht\". Did you mean 'path'": {"deepspeed_ext": {"monitor": {"paht": "x"}}},
    r'"deepspeed_ext\.monitor\.path" must be a file': {"deepspeed_ext": {"monitor": {"path": "."}}},
    r'"deepspeed_ext" must be an object': {"deepspeed_ext": True},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_values_are_named(message):
    with pytest.raises(DeepSpeedExtError, match=message):
        start(CLEAN | WRONG[message])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradient_cliping": 2.0}, "\"gradient_cliping\" is unknown.*Did you mean 'gradient_clipping'"),
        ({"monitor": {"every": 2}}, '"monitor" has no effect at the top level. Put it inside "deepspeed_ext"'),
    ],
)
def test_what_deepspeed_accepts_still_starts_with_a_warning(change, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert train(start(CLEAN | change), 1).global_steps == 1
    assert any("deepspeed_ext:" in str(w.message) and w.filename.endswith("harness.py") for w in caught)  # the caller


@pytest.mark.filterwarnings("error:deepspeed_ext")
def test_unused_autos_get_one_line_on_one_rank(caplog):
    autos = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    assert train(start(CLEAN | autos), 1).global_steps == 1
    start({"train_batch_size": 4, "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}})  # a reference model
    lines = [line for line in caplog.messages if '"auto"' in line]
    assert len(lines) == (rank() == 0) and all("bf16.enabled" in line and "bucket_size" in line for line in lines)


def test_a_path_inside_the_config(tmp_path):
    train(start(CLEAN | {"deepspeed_ext": {"monitor": {"path": tmp_path / "grads.jsonl"}}}), 1)
    assert (tmp_path / "grads.jsonl").exists() == (rank() == 0)


def test_an_unsupported_deepspeed_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(deepspeed, "__version__", "0.19.5")
        with pytest.raises(DeepSpeedExtError, match=rf"supports deepspeed{compat.SUPPORTED}, but found 0\.19\.5"):
            start(CLEAN)
    monkeypatch.delattr(deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3, "_update_scale")
    with pytest.raises(DeepSpeedExtError, match=rf"{compat.SUPPORTED}.*has no _update_scale"):
        start(CLEAN)


def test_an_engine_without_an_optimizer_takes_null_for_clipping():
    assert start({"train_micro_batch_size_per_gpu": 2, "gradient_clipping": None})(batch(0)).isfinite()
