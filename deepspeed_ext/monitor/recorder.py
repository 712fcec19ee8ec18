"""Turns the gradients of an update into a record, in one collective."""

import contextlib
import enum
import math
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

from .._torch import profiled
from ..config.settings import BLOCK, MonitorSettings
from ..errors import ArgumentError, ConfigError
from ..gradients.grad_norm import GradNormResult, NonFinite
from ..gradients.param_index import ParamIndex
from ..gradients.statistics import combine, measure
from ..gradients.window import Window
from ..log import warn
from ..ops.reference import MAX_ABS, STATS_COLUMNS
from ..reduction.layout import ShardLayout
from .log_file import LogFile
from .noise import NoiseScale, sum_of_squared_shares
from .records import Record
from .resources import Bytes, MemoryGauge, Stopwatch, by_place
from .samples import SampleWatch
from .updates import UpdateMeter


class Outcome(enum.Enum):
    """What becomes of a recorded update."""

    AS_USUAL = enum.auto()  # applied, unless it has NaN or Inf
    OVERFLOW = enum.auto()  # skipped while a dynamic loss scale finds its level
    DISCARDED = enum.auto()  # by a step hook


class Update(NamedTuple):
    step: int
    result: GradNormResult
    nonfinite: list[NonFinite]
    outcome: Outcome
    batch_size: int  # the samples of one backward pass on all ranks
    loss: torch.Tensor | None  # this rank's
    rates: list[float | None]
    clipping: float  # the limit, or 0


class Sources(NamedTuple):
    """What a record tells of the parts above the monitor."""

    optimizer: torch.optim.Optimizer
    held_bytes: Callable[[], Bytes]
    gathered_weights: Callable[[], list[torch.Tensor]]


class _Begun(NamedTuple):
    """What the update would change."""

    update: Update
    table: torch.Tensor
    loss_scale: float
    samples: dict[str, Any]
    memory: list[int]


class Recorder:
    """Owns the file, the listeners and the running estimate of the noise scale."""

    def __init__(self, settings: MonitorSettings, window: Window, param_index: ParamIndex, sources: Sources) -> None:
        self._every, self._window, self._param_index, self._sources = settings.every, window, param_index, sources
        try:
            selected = None if settings.select is None else param_index.many(settings.select)
        except ArgumentError as error:
            raise ConfigError(f'Config key "{BLOCK}.monitor.select": {error}') from error
        self._selected = None if selected is None else {id(param) for param in selected.values()}
        self._layouts: list[ShardLayout] = []
        self._unsaid: dict[str, Any] = {}  # fields that only the next record gets
        rank = torch.distributed.get_rank()
        self._file = None if settings.path is None else LogFile(_path_for(Path(settings.path), rank))
        self.listeners: list[Callable[[Record], None]] = []
        self._run = secrets.token_hex(4)  # not from `random`, which the program seeds
        self._start = self._last_step = 0
        self.samples = SampleWatch(settings, window) if settings.samples else None
        self._begun: _Begun | None = None
        self._stopwatch, self._updates = Stopwatch(window.comm.device), 0  # since the last record
        self._gauge = MemoryGauge(window.comm.device, sources.held_bytes, sources.gathered_weights)
        window.phases.on_pass = self._stopwatch.follow_pass  # also one that `loss.backward()` begins

    @contextlib.contextmanager
    def measuring(self, phase: str) -> Iterator[None]:
        may_be_recorded = not self._last_step or self.is_due(self._last_step + 1)  # a resumed run's first may be
        in_use = self._gauge.in_use() if phase == "forward" and may_be_recorded else None
        self._stopwatch.begin(phase)
        try:
            yield
        finally:
            self._stopwatch.end(phase)
        if in_use is not None:
            self._gauge.note_forward(in_use)

    def begin_update(self, step: int) -> None:
        if step != self._last_step + 1:  # a checkpoint has been loaded
            self._start = step - 1
        self._last_step, self._begun, self._updates = step, None, self._updates + 1

    def is_due(self, step: int) -> bool:
        return step % self._every == 0

    @profiled("monitor")
    def begin(self, update: Update) -> None:
        """Before the update."""
        if update.result.layouts != self._layouts:
            self._lay_out(update.result.layouts)
        window, is_regular = self._window, self.is_due(update.step)
        samples = self.samples.fields(is_regular) if self.samples else {}
        memory = self._gauge.read(update.step)
        self._begun = _Begun(update, self._measure(update), window.storage.loss_scale(), samples, memory)
        self._meter.begin()

    @profiled("monitor")
    def finish(self) -> None:
        """Before the window closes."""
        if self._begun is None:
            return
        (update, table, scale, samples, memory), self._begun = self._begun, None
        table = torch.cat([table, self._meter.finish()], dim=1)
        self._stopwatch.lap()
        columns, memory = self._combine(table, memory)
        seconds, self._updates = self._stopwatch.take(max(self._updates, 1)), 0
        if not self._own:
            return
        window, (step, result, nonfinite, outcome, batch_size, _, rates, clipping) = self._window, update
        squares, total, largest, zeros, spoiled, pieces, weights, losses, changes = columns[self._own].T
        zeros -= self._paddings
        with numpy.errstate(all="ignore"):
            if result.is_finite and outcome is Outcome.AS_USUAL:
                shares = sum_of_squared_shares(window.synced_at, self._ranks)
                unedited = numpy.array([self._layouts[i] not in window.hooks.edited for i in self._own])
                count = window.backwards * batch_size
                self._noise.add(squares / scale**2, pieces / scale**2, shares, unedited, count)
            norms = numpy.sqrt(squares) / scale
            tables = {
                "norm": norms,
                "max_abs": numpy.where(numpy.isnan(squares), numpy.nan, largest / scale),
                "mean": total / self._numels / scale,
                "zero_fraction": zeros / self._numels,
                "nonfinite_count": spoiled,
                "grad_to_weight": norms / numpy.sqrt(weights),
                "update_to_weight": numpy.sqrt(changes / weights),
            }
        overall = {
            "run": self._run,
            "start": self._start,
            "every": self._every,
            "dtype": self._dtype,
            "loss": float(losses[0] / self._ranks[0]),
            "lr": [rate if rate is None or math.isfinite(rate) else None for rate in rates],
            "clipping": clipping,
            "global_norm": result.norm / scale,
            "noise_scale": self._noise.overall(),
            "nonfinite": [record._asdict() for record in nonfinite],
            "loss_scale_overflow": outcome is Outcome.OVERFLOW,
            "skipped": outcome is Outcome.DISCARDED,
            "seconds": seconds,
            "memory": by_place(memory),
            **samples,
            **self._unsaid,
        }
        self._unsaid = {}
        shown = {field: (self._names, values[self._shown].tolist()) for field, values in tables.items()}
        by_layer = self._noise.by_layer()
        shown["layer_noise_scale"] = (self._layer_names, [by_layer[i] for i in self._shown_layers])
        self._emit(Record(step, overall, shown))

    def _combine(self, table: torch.Tensor, memory: list[int]) -> tuple[Any, Any]:
        """The memory's figures ride in further rows, in the column of which the ranks' largest is taken."""
        rows = numpy.zeros((len(memory), table.shape[1]))
        rows[:, MAX_ABS] = memory
        table = torch.cat([table, torch.from_numpy(rows).to(table.device, non_blocking=True)])
        columns = combine(self._layouts + self._widest * len(memory), table).numpy()
        return columns, columns[-len(memory) :, MAX_ABS]

    def _lay_out(self, layouts: list[ShardLayout]) -> None:
        """The first rank of each group reports, so each part of a model-parallel model has one writer."""
        self._layouts = layouts
        self._widest = sorted(layouts, key=lambda layout: layout.group.size)[-1:]
        self._position = {layout: i for i, layout in enumerate(layouts)}
        self._wanted = [x if self._selected is None or id(x.param) in self._selected else None for x in layouts]
        self._meter = UpdateMeter(self._window, self._wanted)
        places = {id(param): place for place, param in enumerate(self._param_index.params.values())}
        self._own = [i for i, layout in enumerate(layouts) if layout.group.rank == 0]
        self._own.sort(key=lambda i: places.get(id(layouts[i].param), len(places)))  # the model's order
        own = [layouts[i] for i in self._own]
        self._shown = [i for i, position in enumerate(self._own) if self._wanted[position]]
        self._names = tuple(own[i].name for i in self._shown)
        groups = self._sources.optimizer.param_groups
        group_of = {id(param): number for number, group in enumerate(groups) for param in group["params"]}
        self._unsaid["parameters"] = {
            own[i].name: {"numel": own[i].numel, "group": group_of.get(id(own[i].param))} for i in self._shown
        }
        self._numels = numpy.array([layout.numel for layout in own], dtype=numpy.float64)
        is_padded = [layout.placement is None and not layout.replicated for layout in own]
        self._paddings = numpy.array([layout.chunk * layout.group.size - layout.numel for layout in own]) * is_padded
        self._ranks = numpy.array([layout.group.size for layout in own], dtype=numpy.float64)
        dtypes = (dtype for layout in layouts for dtype in (layout.param.dtype, layout.comm_dtype))
        self._dtype = str(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default="")).removeprefix("torch.")
        self._noise = NoiseScale([_layer_of(layout.name) for layout in own])
        shown_layers = set(map(_layer_of, self._names))
        self._shown_layers = [i for i, layer in enumerate(self._noise.layers) if layer in shown_layers]
        self._layer_names = tuple(self._noise.layers[i] for i in self._shown_layers)

    def _measure(self, update: Update) -> torch.Tensor:
        """This rank's, per parameter: the statistics, the squares of its unreduced pieces and weights, and the loss."""
        window, layouts, table = self._window, self._layouts, update.result.table
        if table.shape[1] < len(STATS_COLUMNS):  # a record out of turn
            table = measure(list(window.reducer.reduced.filled(layouts).values()), window.comm, detailed=True)
        if layouts and layouts[0].replicated:  # count one replica
            is_first = torch.tensor([layout.group.rank == 0 for layout in layouts], device=table.device)
            table = table.where(is_first[:, None], 0.0)
        pieces = table.new_zeros(len(layouts))
        if sent := [reading for reading in window.reducer.local.readings.values() if reading.share]:
            positions = [self._position.get(layout, len(layouts)) for reading in sent for layout in reading.layouts]
            index, squares = (
                torch.tensor(positions, device=table.device),
                torch.cat([r.squares * r.share**2 for r in sent]),
            )
            pieces = table.new_zeros(len(layouts) + 1).index_add_(0, index, squares)[:-1]
        weights = window.storage.measure_weights(self._wanted, window.comm)
        loss = table.new_full((), math.nan) if update.loss is None else update.loss.to(table)
        return torch.cat([table, pieces[:, None], weights, loss.expand(len(layouts), 1)], dim=1)

    def _emit(self, record: Record) -> None:
        if self._file is not None:
            self._file.append(record.line())
        for listener in self.listeners:
            try:
                listener(record)
            except Exception as error:  # the other ranks have gone on to the update
                warn(f"the monitor could not pass on its figures ({error!r}). Training goes on.")


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _path_for(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path
