import json
import warnings

import pytest
from config_files import CLEAN, SAVED_AS, TEXT

import deepspeed_ext
from deepspeed_ext.config.reader import read_config


@pytest.mark.parametrize("variant", SAVED_AS)
def test_every_way_to_save_it_reads_the_same(variant, tmp_path):
    (path := tmp_path / "config.json").write_bytes(SAVED_AS[variant])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "deepspeed_ext")
        assert json.loads(json.dumps(read_config(path, False, False))) == CLEAN


def test_unreadable_files_are_named(tmp_path):
    for name, text, message in [
        ("cut", TEXT[:60], "Cannot read the config file .*cut"),
        ("twice", '{"a": 1, "a": 2}', "twice.*Duplicate keys"),
        ("list", "[1]", "must be an object"),
        ("blank", "\n", "blank is empty"),
        ("missing", None, "missing does not exist"),
    ]:
        if text:
            (tmp_path / name).write_text(text)
        with pytest.raises(deepspeed_ext.DeepSpeedExtError, match=message):
            deepspeed_ext.initialize(config=tmp_path / name)
