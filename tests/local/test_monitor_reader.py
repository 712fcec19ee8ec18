"""The report on files with several runs, with damage, and with seeded nonsense."""

import json
import math
import random
import re

import pytest

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.monitor import history
from deepspeed_ext.monitor.compare import write_comparison
from deepspeed_ext.monitor.history import read_history
from deepspeed_ext.monitor.plot import draw
from deepspeed_ext.monitor.records import Record
from deepspeed_ext.monitor.report import write_report


def line(step, run="a", start=0, every=1, names=("w",), norm=1.0, **fields):
    spoiled = [{"name": names[0], "rank": 1, "micro_step": 0}] * math.isnan(norm)
    overall = {"global_norm": norm, "noise_scale": 4.0, "nonfinite": spoiled, **fields}
    overall |= {"run": run, "start": start, "every": every} if run else {}
    table = (tuple(names), [norm] * len(names))
    return Record(step, overall, dict.fromkeys(["norm", "max_abs", "grad_to_weight", "update_to_weight"], table)).line()


@pytest.fixture
def read(tmp_path):
    def read(lines):
        (tmp_path / "grads.jsonl").write_bytes(lines if isinstance(lines, bytes) else "".join(lines).encode())
        return read_history(tmp_path / "grads.jsonl")

    return read


def summary(found):
    return [(run.steps.tolist(), list(run.nonfinite)) for run in found.runs]


NAN = math.nan
FILES = {
    "two engines": (
        [line(1), line(1, "b"), line(2, norm=NAN), line(2, "b"), line(3), line(3, "b")],
        [([1, 2, 3], [2]), ([1, 2, 3], [])],
    ),
    "a clean rerun": (
        [line(3, every=10, norm=NAN), line(10, every=10), line(10, "b", every=10)],
        [([3, 10], [3]), ([10], [])],
    ),
    "a rerun after the first release": ([line(3, None, norm=NAN), line(10, every=10)], [([3], [3]), ([10], [])]),
    "resumed from the first release": ([line(1, None), line(2, None), line(2, start=1)], [([1, 2], [])]),
    "resumed from before a NaN": (
        [line(10, every=10), line(12, every=10, norm=NAN), line(17, every=10, norm=NAN), line(20, "b", 15, 10)],
        [([10, 12, 20], [12])],
    ),
    "rolled back": ([line(10, every=10), line(17, norm=NAN), line(20, "a", 15)], [([10, 20], [])]),
    "resumed after a rerun that died early": (
        [line(1), line(2), line(3), line(1, "b", norm=NAN), line(4, "c", 3)],
        [([1], [1]), ([1, 2, 3, 4], [])],
    ),
    "two engines resumed": (
        [line(1, norm=NAN), line(1, "b", names="v"), line(2, "c", 1), line(2, "d", 1, names="v")],
        [([1, 2], [1]), ([1, 2], [])],
    ),
    "two like engines resumed": (
        [line(1), line(1, "b", norm=NAN), line(2), line(2, "b"), line(3, "c", 2), line(3, "d", 2)],
        [([1, 2], []), ([1, 2], [1]), ([3], []), ([3], [])],
    ),
}


@pytest.mark.parametrize("case", FILES)
def test_each_run_gets_its_own_verdict(case, read):
    lines, expected = FILES[case]
    found = read(lines)
    assert summary(found) == expected
    verdicts = re.findall(r"nothing stands out|NaN or Inf\n +First at step (\d+)", write_report(found))
    assert verdicts == [str(steps[0]) if steps else "" for _, steps in expected]


def test_the_plots_paths_are_the_true_ones(read, tmp_path):
    found = read([line(1, "old"), *FILES["two engines"][0]])
    assert draw(found, tmp_path / "x") == [tmp_path / "x.png", tmp_path / "x.run2.png"]
    assert sorted(path.name for path in tmp_path.glob("x*")) == ["x.png", "x.run2.png"]
    with pytest.raises(DeepSpeedExtError, match="it is a folder"):
        draw(found, tmp_path)


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (line(2, global_norm="n/a"), "\"global_norm\" is 'n/a'"),
        (line(2, noise_scale=[1]), '"noise_scale" is [1]'),
        (line(2, nonfinite="yes"), "\"nonfinite\" is 'yes'"),
        (line(2).replace('"w": 1.0', '"w": [1, 2]', 1), '"norm.w" is [1, 2]'),
        (line(2).replace('"max_abs": {"w": 1.0', '"max_abs": {"w": "junk"'), "\"max_abs.w\" is 'junk'"),
        (line(2).replace('"max_abs": {', '"max_abs": {junk'), "it is not JSON"),
        (line(10**30), '"step" is 1000'),
        ("[" * 10_000 + "]" * 10_000 + "\n", "it is nested too deeply"),
        ('{"version": 2, "step": "new"}\n', "version 2"),
    ],
    ids=lambda value: value[:20],
)
def test_a_line_that_cannot_be_used_is_named_and_the_rest_is_read(damaged, cause, read):
    assert summary(found := read([line(1), damaged, line(3)])) == [([1, 3], [])]
    assert f"1 (line 2: {cause}" in write_report(found)
    with pytest.raises(DeepSpeedExtError, match="line 1"):
        read([damaged])


def test_limits_name_the_line(read, tmp_path, monkeypatch):
    with (tmp_path / "long").open("w") as file:
        file.write(line(1))
        file.truncate(1500 << 20)  # a hole, which takes no space
    with pytest.raises(DeepSpeedExtError, match="line 2 is longer than the limit of 128 MiB"):
        read_history(tmp_path / "long")
    with pytest.raises(DeepSpeedExtError, match="by line 1001 there are more than 1,000 runs"):
        read([line(1, str(run)) for run in range(1010)])
    monkeypatch.setattr(history, "MOST_CELLS", 100)
    with pytest.raises(DeepSpeedExtError, match="by line 11 a run has more than 100 norms"):
        read([line(step, names=[str(step)]) for step in range(1, 50)])


ODD_NAMES = ["a\x1b[2Jb", "two\nlines", "nul\0", "\ud800", "\u202eturned", r"$\x$", "a/b", "a b", "a_b", "é" * 300]


def test_names_stay_text(read, tmp_path):
    last = json.loads(line(9, names=[*ODD_NAMES, "fine"], norm=0.0))
    last["norm"]["fine"] = 1.0
    found = read([line(1, names=ODD_NAMES, norm=NAN), json.dumps(last)])
    text = write_report(found)
    assert text.replace("\n", "").isprintable() and r"'two\nlines'" in text and r"in 'a\x1b[2Jb' (rank 1" in text
    assert draw(found, tmp_path / "out.svg")[0].stat().st_size


def test_each_name_gets_a_tag_and_a_csv_file_of_its_own():
    table = (("plain.weight", "x/y", *ODD_NAMES), list(range(12)))
    figures = Record(1, {"global_norm": NAN, "noise_scale": NAN}, {"norm": table}).figures()
    files = {re.sub("[/ ]", "_", tag) + ".csv" for tag in figures}
    assert len(files) == 12 and all(file.isprintable() and len(file.encode()) < 255 for file in files)
    assert [figures[f"grads/norm/{name}"] for name in ("plain.weight", "x/y", "a_b")] == [0, 1, 10]


VALUES = [None, True, -1, 0, 2.5, 1e308, 5e-324, 10**400, math.inf, NAN, "", "\x1b", [], [[1]], {}, {"a": {}}, [{}]]


def spoil(rng, value):
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value))
        return {k: v for k, v in value.items() if k != key} | (
            {key: spoil(rng, value[key])} if rng.random() < 0.9 else {}
        )
    if isinstance(value, list) and value and rng.random() < 0.8:
        return [spoil(rng, value[0])]
    return rng.choice(VALUES)


def nonsense(rng):
    lines = []
    for step in range(1, rng.randint(2, 14)):
        norm = rng.choice([1.0, 1.0, 0.0, 1e-30, 1e30, NAN])
        names = rng.sample(ODD_NAMES, rng.randint(1, 3))
        sample = {"rank": 0, "micro_step": 0, "row": 1, "norm": 2.0, "loss": 3.0, "tokens": [4, 5], "worst": 1}
        more = {
            "clipping": 1e-3,
            "parameters": {name: {"numel": 4, "group": rng.randrange(2)} for name in names},
            "skipped": rng.random() < 0.1,
            "loss": norm,
            "lr": [0.1, 1e-4],
            "median_sample_loss": 1.0,
            "samples": [sample],
        }
        text = line(step, rng.choice("aab"), rng.choice([0, 0, 3]), 1, names, norm, **more)
        lines.append(json.dumps(spoil(rng, json.loads(text))) + "\n" if rng.random() < 0.5 else text)
    data = bytearray("".join(lines).encode())
    for _ in range(rng.choice([0, 0, 1, 5])):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 30])] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("draws", "plots"), [(200, 0), pytest.param(2000, 6, marks=[pytest.mark.slow, pytest.mark.long])]
)
def test_nonsense_gives_a_report_or_a_message(draws, plots, read, tmp_path):
    reports = 0
    for seed in range(draws):
        try:
            text = write_report(found := read(nonsense(random.Random(seed))))
        except DeepSpeedExtError as error:
            text = str(error)
            assert "line " in text, seed
        else:
            reports += 1
            assert all((run.steps[1:] > run.steps[:-1]).all() for run in found.runs), seed
            assert write_comparison(found.runs[0], found.runs[-1]).replace("\n", "").isprintable(), seed
            assert seed >= plots or draw(found, tmp_path / "out.png")
        assert text.replace("\n", "").isprintable(), seed
    assert reports > draws * 0.8


def test_samples_are_shown_where_only_they_spike_and_checked_like_all_else(read):
    def samples(norm):
        return [{"rank": 1, "micro_step": 2, "row": 3, "norm": norm}, {"rank": 0, "micro_step": 0, "row": 0, "norm": 1}]

    lines = [line(step, samples=samples(50.0 if step == 4 else 2.0)) for step in range(1, 10)]
    report = write_report(read([*lines, line(10, samples=[3]), line(11, samples=samples("large"))]))
    assert (
        "step 4, the largest sample's norm: 50, 25 times its usual level\n      rank 1, micro-step 2, row 3" in report
    )
    assert 'damaged: 2 (line 10: "samples.0" is 3' in report and "samples" not in write_report(read([line(1)]))


@pytest.mark.parametrize(("spread", "factor", "is_spike"), [(0.05, 3, True), (0.6, 3, False), (0.6, 300, True)])
def test_a_spike_is_measured_against_the_runs_own_spread(spread, factor, is_spike, read):
    rng = random.Random(0)
    lines = [line(step, norm=factor if step == 70 else rng.lognormvariate(0, spread)) for step in range(1, 200)]
    report = write_report(read(lines))
    assert ("Spikes: 1\n" in report and "At step 70" in report) if is_spike else "Spikes" not in report


def test_the_most_unusual_samples_are_listed_with_no_spike_and_quoted_safely(read):
    def record(step):
        sample = {"rank": 0, "micro_step": 0, "row": step, "norm": 1.0, "loss": 6.0 if step == 7 else 3 + step / 100}
        sample |= {"tokens": [0, 1, 2], "worst": 1}
        return line(step, samples=[sample], samples_by_loss=[sample], median_sample_loss=3.0)

    report = write_report(read(map(record, range(1, 30))), lambda ids: "".join(['a"', "\x1b", "\nb"][i] for i in ids))
    assert "Spikes" not in report and report.count("micro-step") == 10
    expected = "others.\n   step 7, rank 0, micro-step 0, row 7: loss 6 (2.0 times the median), norm 1\n"
    assert expected + r'       "a\">>\x1b<<\nb"' in report


def test_compare_names_the_first_step_and_the_parameters_that_differ(read):
    def run(dtype="float32", steps=range(1, 9), names="wv", **changes):
        lines = (json.loads(line(step, names=names, dtype=dtype, loss=2.0, lr=[0.1])) for step in steps)
        return read(json.dumps(each | changes.get(f"step{each['step']}", {})) + "\n" for each in lines).runs[0]

    rounded, changed = {"norm": {"w": 1.00001, "v": 1.0}}, {"norm": {"w": 1.0, "v": 1.02}, "lr": [0.1]}
    assert "The runs agree" in write_comparison(run(), run(step2=rounded))
    told = write_comparison(run(), run(step2=rounded, step5=changed, step7={"loss": 9.0}))
    assert "part at step 5" in told and "  v  1 against 1.02" in told and "1 of 2" in told and "was 1e-05" in told
    assert "The runs agree" in write_comparison(run("bfloat16"), run(step5=changed))
    assert "the rate of group 0  0.1 against 0.2" in write_comparison(run(), run(step3={"lr": [0.2]}))
    assert "part at step 4" in write_comparison(run(), run(step4={"global_norm": None}))
    told = write_comparison(run(), run(steps=range(20, 22), names="wu"))
    assert "no step in common" in told and "only in the second run: u" in told


def test_a_line_keeps_every_name_and_digit():
    names, values = ("100%s", 'a"b,c', "é\udc80\n", "big"), [1 / 3, NAN, -math.inf, 1e300]
    line = Record(1, {"global_norm": NAN}, {"norm": (names, values), "mean": ((), [])}).line()
    norms = dict(zip(names, [1 / 3, None, None, 1e300], strict=True))
    assert line.isascii() and json.loads(line) == {
        "version": 1,
        "step": 1,
        "global_norm": None,
        "norm": norms,
        "mean": {},
    }
