"""Config files past the limits, and seeded nonsense."""

import json
import random

import pytest

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.config.reader import read_config
from deepspeed_ext.config.settings import read_settings
from deepspeed_ext.errors import ConfigError
from deepspeed_ext.verify import config as verify_config

CLEAN = {
    "train_batch_size": 4,
    "gradient_clipping": 0.5,
    "prescale_gradients": False,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-05, "betas": [0.8, 0.9]}},
    "zero_optimization": {"stage": 2},
    "deepspeed_ext": {"sync": "step", "call_timeout": 30, "monitor": {"every": 2, "path": "é.jsonl"}},
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "config").write_bytes(data if isinstance(data, bytes) else data.encode())
        read_settings(config := read_config(tmp_path / "config", False, False))
        return config

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(encoding, read):
    assert read(json.dumps(CLEAN, indent=1, ensure_ascii=False).replace("\n", "\r").encode(encoding)) == CLEAN


WRONG = {
    "config is nested too deeply": '{\n"a": ' + "[" * 10_000 + "]" * 10_000 + "}",
    "'path' has a letter that is not Unicode.*UTF-8": json.dumps(CLEAN, ensure_ascii=False).encode("cp1252"),
    "\"prescale_gradients\" must be true or false, not 'no'": '{"prescale_gradients": "no"}',
    "too large: line 3": '{\n\n"gradient_clipping": 1e999}',
    "not closed: line 2": '{"a": 1\n/* and so',
    "\"gradient_clipping\" must be a number, not 'n/a'": '{"gradient_clipping": "n/a"}',
    "\"gradient_clipping\" must be a number, not '1e999'": '{"gradient_clipping": "1e999"}',
    "\"fp16\" must be an object, not 'n/a'": '{"fp16": "n/a"}',
}


@pytest.mark.parametrize("message", WRONG)
def test_the_place_is_named(message, read):
    with pytest.raises(ConfigError, match=message):
        read(WRONG[message])


def test_a_huge_file_and_a_dict_that_holds_itself(tmp_path):
    with (tmp_path / "long").open("w") as file:
        file.write("{\n")
        file.truncate(1500 << 20)  # a hole, which takes no space
    with pytest.raises(ConfigError, match="limit of 1 MiB in line 2"):
        read_config(tmp_path / "long", False, False)
    config = {}
    config["fp16"] = config
    with pytest.raises(ConfigError, match="holds itself"):
        read_config(config, False, False)


VALUES = [None, True, -1, 0.5, 10**400, "", "auto", "1e999", "9" * 5000, "\x1b[2J\n", "\0", [], [[1]], {}, {"\x1b": 1}]
PIECES = [
    b"",
    b"/*",
    b"'''",
    b'"',
    b"{",
    b"]",
    b"\\u",
    b"#",
    b"\0",
    b"\xff",
    b"\x1b",
    b"e999",
    b":",
    b"\n",
    b"9" * 5000,
]


def spoil(rng, value):
    if isinstance(value, dict) and value and rng.random() < 0.8:
        key = rng.choice(list(value))
        return value | {key: spoil(rng, value[key])}
    return rng.choice(VALUES)


@pytest.mark.parametrize("draws", [600, pytest.param(4000, marks=pytest.mark.slow)])
def test_nonsense_gives_a_config_or_a_message(draws, read, recwarn):
    configs = 0
    for seed in range(draws):
        rng = random.Random(seed)
        data = bytearray(json.dumps(spoil(rng, CLEAN), indent=rng.choice([None, 1])).encode())
        for _ in range(rng.choice([0, 0, 1, 3])):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1000])] = rng.choice(PIECES)
        try:
            configs += isinstance(read(bytes(data)), dict)
        except ConfigError as error:
            assert "config" in str(error).lower() and str(error).replace("\n", "").isprintable(), seed
    assert configs > draws / 10 and all(str(warning.message).isprintable() for warning in recwarn)


def test_a_stray_byte_spoils_nothing_else_and_verify_reads_alike(tmp_path):
    text = '{"deepspeed_ext": {"monitor": {"path": "é.jsonl"}}, "gradient_clipping": "2"}'
    (path := tmp_path / "config.json").write_bytes(b"# caf\xe9\n" + text.encode())
    expected = {"deepspeed_ext": {"monitor": {"path": "é.jsonl"}}, "gradient_clipping": 2}
    assert read_config(path, True, True) == verify_config.read(path) == expected
    path.write_text('{"gradient_clipping": 1, "gradient_clipping": 2}')
    with pytest.raises(DeepSpeedExtError, match="Duplicate keys"):
        verify_config.read(path)
