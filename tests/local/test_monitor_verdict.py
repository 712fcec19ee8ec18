"""The verdict and the plot's rows, on seeded records that imitate a fine-tuning under Adam."""

import itertools
import json
import math
import random

import pytest
from matplotlib.figure import Figure

from deepspeed_ext.monitor.history import read_history
from deepspeed_ext.monitor.plot import draw
from deepspeed_ext.monitor.report import write_report
from deepspeed_ext.monitor.verdict import judge

PARTS = {"attn.weight": 0.03, "attn.bias": 0.02, "mlp.weight": 0.05, "norm.weight": 1.0}  # an element's size
LORA = {"q.lora_A.weight": 0.02, "q.lora_B.weight": 0.0}


def records(rates=(1e-4,), group=lambda name: 0, parts=PARTS, layers=6, steps=40, loss=lambda step: 3.0, **changes):
    """`changes` has functions from the step and the name to a factor on `gradient` or `update`, or record fields."""
    rng, sizes = random.Random(0), {f"layers.{n}.{part}": size for n in range(layers) for part, size in parts.items()}
    gradient, update = (changes.pop(key, lambda step, name: 1) for key in ("gradient", "update"))
    for step in range(1, steps + 1):
        norms = {name: 0.1 * rng.lognormvariate(0, 0.2) * gradient(step, name) for name in sizes}
        norms |= {name: norms[name] * sizes[name.replace("_A", "_B")] * 1e3 for name in sizes if "lora_A" in name}
        moves = {name: 0.3 * rates[group(name)] * update(step, name) * (norms[name] > 0) for name in sizes}
        yield {
            "version": 1,
            "step": step,
            "loss": loss(step) * rng.lognormvariate(0, 0.03),
            "lr": list(rates),
            "clipping": 1.0,
            "global_norm": math.hypot(*norms.values()),
            "noise_scale": 7.0,
            "norm": norms,
            "grad_to_weight": {name: norms[name] / size / 100 if size else None for name, size in sizes.items()},
            "update_to_weight": {name: moves[name] / size if size else None for name, size in sizes.items()},
            "parameters": {name: {"numel": 10**4, "group": group(name)} for name in sizes} if step == 1 else {},
            **changes,
        }
        sizes = {name: size + moves[name] if "lora_B" in name else size for name, size in sizes.items()}


@pytest.fixture
def read(tmp_path):
    def read(records):
        (tmp_path / "grads.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_history(tmp_path / "grads.jsonl")

    return read


def third(name):
    return int(name.startswith("layers.3."))


def falling(step):
    return 3 * 0.97**step


HIGH, LOW = "The rate is too high", "The rate is too low"
FAULTS = {
    "a high rate": (HIGH, "layers.3.*", {"rates": (1e-4, 2e-2), "group": third}),
    "a high rate and a falling loss": (HIGH, "layers.3.*", {"rates": (1e-5, 1e-3), "group": third, "loss": falling}),
    "a high rate for one part": (HIGH, "layers.*.mlp.*", {"rates": (1e-4, 2e-2), "group": lambda n: int("mlp" in n)}),
    "a high rate for LoRA": (HIGH, "layers.3.*", {"rates": (1e-4, 2e-2), "group": third, "parts": LORA}),
    "a low rate": (LOW, "layers.3.*", {"rates": (1e-4, 5e-7), "group": third}),
    "a low rate for LoRA": (LOW, "layers.3.*", {"rates": (1e-3, 5e-6), "group": third, "parts": LORA}),
    "a high rate for all": (HIGH, "*", {"rates": (2e-3,), "loss": lambda step: 3 + (step > 1) * 4}),
    "a rate of zero for LoRA": ("No movement", "layers.3.*", {"rates": (1e-4, 0), "group": third, "parts": LORA}),
    "left out of the optimizer": ("No movement", "layers.3.*", {"update": lambda step, name: 1 - third(name)}),
    "detached": ("No gradient", "layers.3.*", {"gradient": lambda step, name: 1 - third(name)}),
    "frozen late": ("No gradient", "layers.3.*", {"gradient": lambda step, name: step < 33 or not third(name)}),
    "clipped": ("Clipping at every step", "The global norm is usually 0.", {"clipping": 1e-3}),
}


@pytest.mark.parametrize("case", FAULTS)
def test_the_cause_comes_first_and_alone(case, read):
    title, names, options = FAULTS[case]
    verdict, _, first, detail = write_report(read(records(**options))).splitlines()[:4]
    assert verdict == "Verdict: 1 likely cause." and first.startswith(f"1. {title}")
    assert detail.strip() == names or (case == "clipped" and names in detail)


@pytest.mark.parametrize("case", [case for case in FAULTS if "rate" in case])
def test_a_file_that_names_no_groups_gives_the_same_cause(case, read):
    title, _, options = FAULTS[case]
    new, old = (judge(read(records(**options, **more)).runs[0]).causes for more in ({}, {"parameters": {}}))
    assert (
        old[0].title == title and set(old[0].names) <= set(new[0].names) and 2 * len(old[0].names) >= len(new[0].names)
    )


def test_a_rate_that_is_too_high_for_most_is_not_blamed_on_the_rest(read):
    (cause,) = judge(read(records((2e-2, 1e-4), group=third)).runs[0]).causes
    assert cause.title == HIGH and len(cause.names) == 20 and "200 times above that of group 1" in cause.evidence


CLEAN = {
    "plain": {},
    "LoRA": {"parts": LORA, "rates": (1e-3,)},
    "LoRA at the start of a long warm-up": {"parts": LORA, "rates": (1e-8,), "steps": 8},
    "LoRA+": {"parts": LORA, "rates": (1e-4, 1.6e-3), "group": lambda name: int("lora_B" in name)},
    "a head with 50 times the rate": {"rates": (2e-5, 1e-3), "group": third, "loss": falling},
    "rates that decay by layer": {"rates": [1e-4 * 0.3**n for n in range(6)], "group": lambda name: int(name[7])},
    "Muon": {"rates": (2e-4, 2e-2), "group": third, "update": lambda step, name: 0.05 if third(name) else 1},
    "an optimizer that chooses its rate": {"lr": [0.0]},
    "large first steps": {"gradient": lambda step, name: 300 if step < 3 else 1},
    "mild clipping at every step": {"clipping": 0.1},
    "a bias that cancels out": {"gradient": lambda step, name: 1e-9 if "bias" in name and third(name) else 1},
    "an expert that is seldom used": {"gradient": lambda step, name: step % 7 == 0 or not third(name)},
    "converging": {"gradient": lambda step, name: 0.8**step, "loss": lambda step: 0.8**step},
}


@pytest.mark.parametrize("case", CLEAN)
def test_nothing_stands_out(case, read):
    assert write_report(read(records(**CLEAN[case]))).startswith("Verdict: nothing stands out.\n")


@pytest.mark.parametrize("spike", [5, 12])
def test_a_spike_at_either_end_is_no_drift(spike, read):
    history = read(records(steps=12, gradient=lambda step, name: 500 if step == spike else 1))
    assert [cause.title for cause in judge(history.runs[0]).causes] == ["Spikes"]


def test_a_sparse_update_that_the_sample_missed_is_not_known(read):
    options = {"update": lambda step, name: name != "layers.3.mlp.weight"}
    assert judge(read(records(**options)).runs[0]).causes[0].names == ["layers.3.mlp.weight"]
    assert not judge(read(records(**options, zero_fraction={"layers.3.mlp.weight": 0.99})).runs[0]).causes


def test_a_loss_that_is_not_finite_is_a_cause_though_the_gradients_are(read):
    (cause,) = judge(read(each | {"loss": None} if each["step"] == 9 else each for each in records()).runs[0]).causes
    assert cause.title == "NaN or Inf" and cause.evidence.endswith("The steps are 9.")
    assert not judge(read(each | {"loss": None} for each in records()).runs[0]).causes
    older = {"loss": None, "lr": []}
    assert not judge(read(each | older if each["step"] < 9 else each for each in records()).runs[0]).causes


@pytest.mark.parametrize(("steps", "titles"), [(16, ["Most updates were skipped"]), (60, [])])
def test_a_loss_scale_that_takes_most_of_the_run_to_fall_is_a_cause(steps, titles, read):
    overflow = {"loss_scale_overflow": True, "global_norm": None}
    history = read(each | overflow if each["step"] <= 16 else each for each in records(steps=steps))
    assert [cause.title for cause in judge(history.runs[0]).causes] == titles


def with_samples(records, worst, level=lambda step: 3.0):
    rng = random.Random(1)
    for record in records:
        losses = [level(record["step"]) * rng.lognormvariate(0.1, 0.1) for _ in range(3)]
        losses[0] *= worst if record["step"] == 17 else 1
        samples = [{"rank": 0, "micro_step": 0, "row": row, "loss": loss} for row, loss in enumerate(losses)]
        yield record | {"samples_by_loss": samples, "median_sample_loss": level(record["step"])}


def test_only_samples_outside_the_spread_are_in_the_verdict(read):
    (cause,) = judge(read(with_samples(records(), 3)).runs[0]).causes
    assert [(each.step, each.sample.row) for each in cause.samples] == [(17, 0)]
    for level in (lambda step: 3.0, lambda step: 3 + 30 / step**2):
        report = write_report(read(with_samples(records(), 1.2, level)))
        assert report.startswith("Verdict: nothing stands out.") and "which a clean run could have too" in report
    assert "micro-step" not in write_report(read(with_samples(records((1e-4, 2e-2), third), 3)))


def test_a_handful_of_records_give_no_noise_scale_and_the_first_steps_no_cause(read):
    assert "Noise scale" not in write_report(read(records(steps=19)))
    assert "Noise scale: 7 samples" in write_report(read(records(steps=20)))
    assert "nothing stands out. The first 4 updates" in write_report(read(records(steps=3, clipping=1e-9)))


@pytest.mark.parametrize(("layers", "labels"), [(12, 48), (126, 42), (100, 50)])
def test_the_plot_has_the_models_order_and_labels_that_do_not_touch(layers, labels, read, tmp_path, monkeypatch):
    def in_the_optimizers_order(record):
        return record | {"norm": dict(sorted(record["norm"].items(), key=lambda item: (third(item[0]), item[0])))}

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: (figures.append(figure), save(figure, path)))
    history = read(map(in_the_optimizers_order, records((1e-4, 2e-2), third, layers=layers, steps=8)))
    assert [int(name.split(".")[1]) for name in history.runs[0].names] == [n for n in range(layers) for _ in PARTS]
    draw(history, tmp_path / "out.png")
    gradients, updates = figures[0].axes[:2]
    texts = gradients.get_yticklabels()
    boxes = [text.get_window_extent() for text in texts]
    assert len(texts) == labels and not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    assert all(text.get_fontsize() >= 8 and text.get_text().startswith("layers.") for text in texts)
    assert {text.get_text().split(".")[1] for text in texts if text.get_fontweight() == "bold"} == {"3"}
    cells = updates.collections[0].get_array()
    assert cells.shape == (4 * layers, 8) and cells[:, -1].argmax() // 4 == 3
