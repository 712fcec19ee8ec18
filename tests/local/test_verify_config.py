import copy
import json
from pathlib import Path

import pytest
from config_files import CLEAN, SAVED_AS, for_trainer

from deepspeed_ext.cli import main
from deepspeed_ext.verify.config import Machine, adapt, own_swap_folders, read

MACHINE = Machine(ranks=4, rows=2, width=100, has_bf16=True, has_fp16=True)


@pytest.mark.parametrize("variant", SAVED_AS)
def test_files_as_people_save_them(variant, tmp_path):
    (path := tmp_path / "config.json").write_bytes(SAVED_AS[variant])
    assert adapt(read(path), MACHINE) == adapt(CLEAN, MACHINE)


@pytest.mark.parametrize("has_bf16", [True, False])
def test_every_auto_is_filled_in_and_one_precision_chosen(has_bf16):
    before = copy.deepcopy(original := for_trainer(3))
    config, left_out = adapt(original, Machine(4, 2, 100, has_bf16, has_fp16=True))
    assert "auto" not in json.dumps(config) and left_out == ["scheduler", "steps_per_print"] and original == before
    assert (config["bf16"]["enabled"], config["fp16"]["enabled"]) == (has_bf16, not has_bf16)
    assert config["zero_optimization"]["stage3_param_persistence_threshold"] == 1000


@pytest.mark.parametrize(("total", "micro_steps"), [(16, 1), (48, 3), (4096, 4), ("auto", 1)])
def test_accumulation_follows_the_batch_sizes(total, micro_steps):
    config, _ = adapt({"train_batch_size": total, "train_micro_batch_size_per_gpu": 4}, MACHINE)
    assert config["gradient_accumulation_steps"] == micro_steps and "train_batch_size" not in config


def test_swap_files_go_to_a_new_folder_that_is_removed(tmp_path):
    config = {"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}}
    with own_swap_folders(config) as own:
        folder = Path(own["zero_optimization"]["offload_param"]["nvme_path"])
        (folder / "swap").write_text("x")
    assert folder.parent == tmp_path and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist"),
        ('{"bf16": {', "Cannot read the config file"),
        ("", "is empty"),
        ("[1]", "must be an object"),
        ('{"hidden_size": 4096}', "not a DeepSpeed config"),
        ('{"bf16": true}', '"bf16" must be an object'),
        ('{"gradient_clipping": "1,5"}', '"gradient_clipping" must be a number'),
        ('{"optimizer": {"type": "AdamW", "params": 3}}', '"params" must be an object'),
    ],
)
def test_a_bad_file_is_named_before_any_rank_starts(text, message, tmp_path, capsys):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    assert main(["verify", "--config", str(tmp_path / "config.json")]) == 2
    assert message in (output := capsys.readouterr()).err and not output.out


def test_bad_numbers_of_ranks(capsys, monkeypatch):
    assert main(["verify", "--ranks", "0"]) == 2 and "at least 1" in capsys.readouterr().err
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert main(["verify", "--ranks", "2"]) == 2 and "a launcher has done so" in capsys.readouterr().err
