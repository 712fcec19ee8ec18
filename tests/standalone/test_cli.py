import json
import math
import os
import re
import subprocess
import sys

import numpy
import pytest
from launching import run
from matplotlib.image import imread

from deepspeed_ext.cli import main
from deepspeed_ext.monitor.records import Record


def line(step, norms, **overall):
    overall = {"global_norm": math.hypot(*norms.values()), "noise_scale": 40.0, "nonfinite": [], **overall}
    table = (tuple(norms), list(norms.values()))
    return Record(step, overall, {"norm": table, "max_abs": table}).line()


def eventful_run(steps=200, bystanders=20):
    rng = numpy.random.default_rng(0)
    for step in range(1, steps + 1):
        norms = {f"calm.{i}": norm for i, norm in enumerate(rng.lognormal(-3, 0.2, bystanders))}
        norms |= {"fades": 0.1 * 0.95**step, "grows": 0.01 * 1.04**step, "jumps": 9.0 if step == 77 else 0.05}
        norms |= {"unused": 0.0, "starts.at.zero": 0.02 * (step > 1), 'odd"%s$': 0.05}
        norms["catches.up"] = min(1e-5 * 1.1**step, 0.05)
        if step == 30:
            spoiled = [{"name": "calm.0", "rank": 0, "micro_step": 0}]
            yield line(step, norms | {"calm.0": math.inf}, nonfinite=spoiled, loss_scale_overflow=True)
        elif step in (150, 160):
            yield line(step, norms | {"calm.3": math.nan}, nonfinite=[{"name": "calm.3", "rank": 1, "micro_step": 2}])
        else:
            yield line(step, norms)


def report(capsys, path, *options, status=0):
    assert main(["report", str(path), *map(str, options)]) == status
    return "".join(capsys.readouterr())


def names_by_cause(text):
    return dict(re.findall(r"^\d\. (.*), in \d+ of .*\n +(.*)", text, re.MULTILINE))


def test_findings_and_plot(tmp_path, capsys):
    (path := tmp_path / "grads.jsonl").write_text("".join(eventful_run())[:-25])
    text = report(capsys, path, "--plot", tmp_path / "out.png")
    names = {"No gradient": "unused", "Exploding gradients": "grows", "Vanishing gradients": "fades", "Spikes": "jumps"}
    assert names_by_cause(text) == names
    assert "199 records of 27 parameters" in text and "cut off or damaged: 1" in text and "At step 77" in text
    assert "First at step 150, in calm.3 (rank 1, micro-step 2). Updates hit: 2." in text
    picture = imread(tmp_path / "out.png")
    assert len(numpy.unique(picture.reshape(-1, 4), axis=0)) > 200


def test_a_thousand_troubled_parameters_fit_on_a_screen(tmp_path, capsys):
    lines = (line(step, {f"layer.{i}": 0.5**step for i in range(1000)}) for step in range(1, 41))
    (path := tmp_path / "grads.jsonl").write_text("".join(lines))
    text = report(capsys, path, "--plot", tmp_path / "out.png")
    assert "Vanishing gradients, in 1000 of 1000 parameters" in text and len(text.splitlines()) < 30


def test_a_run_resumed_from_an_earlier_step_replaces_what_followed(tmp_path, capsys):
    lines = [line(step, {"a": norm}) for step, norm in [(1, 1.0), (2, 1.0), (3, 1e9), (2, 1.0)]]
    (path := tmp_path / "grads.jsonl").write_text("".join(lines) + line(3, {"a": 1.0, "b": 1.0}))
    assert "3 records of 2 parameters" in (text := report(capsys, path)) and "1e+09" not in text


@pytest.mark.parametrize("norms", [{"a": 1.0}, {"a": 0.0}, {"a": math.nan}, {}])
def test_a_single_record(norms, tmp_path, capsys):
    (path := tmp_path / "grads.jsonl").write_text(line(5, norms))
    assert "steps 5 to 5" in report(capsys, path, "--plot", tmp_path / "out.png")


def test_a_file_that_another_program_has_rewritten(tmp_path, capsys):
    lines = (json.dumps(json.loads(text), sort_keys=True) for text in eventful_run())
    (path := tmp_path / "grads.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert names_by_cause(report(capsys, path))["Exploding gradients"] == "grows"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (b'{"loss": 1.0, "step": 3}\n' * 50, "holds no records of the deepspeed_ext monitor"),
        (bytes(range(256)) * 9, "holds no records"),
        (b'{"version": 2, "step": 1, "norm": {}}\n', "records of version 2"),
    ],
)
def test_files_that_are_not_ours(content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    assert message in report(capsys, tmp_path / "file", status=1)


def test_a_closed_pipe_is_no_error_and_the_plot_is_still_drawn(tmp_path):
    (path := tmp_path / "grads.jsonl").write_text(line(5, {"a": 1.0}))
    reader, writer = os.pipe()
    os.close(reader)
    command = ["deepspeed-ext", "report", path, "--plot", tmp_path / "out.png"]
    with open(writer, "w") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 0 and "BrokenPipe" not in result.stderr and (tmp_path / "out.png").exists()


def test_importing_the_package_loads_and_patches_nothing():
    run([sys.executable, "-c", "import sys, deepspeed_ext.cli; assert not {'torch', 'deepspeed'} & set(sys.modules)"])


def test_doctor(tmp_path):
    output = run(["deepspeed-ext", "doctor"])
    assert "supported (>=0.19.6,<0.21)" in output and "passed their self-check" in output and "FAIL" not in output
    (tmp_path / "deepspeed.py").write_text("__version__ = '0.19.0'")
    output = run(["deepspeed-ext", "doctor"], succeeds=False, CXX="no-such-compiler", PYTHONPATH=str(tmp_path))
    assert "Install g++ or set CXX" in output and 'pip install "deepspeed>=0.19.6,<0.21"' in output
