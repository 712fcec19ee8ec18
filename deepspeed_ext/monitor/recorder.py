"""Turns the examination of an update into a record, in one collective."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch

from ..errors import ArgumentError, ConfigError
from ..gradients.health import Examination, NonFinite
from ..gradients.selection import Catalog
from ..gradients.statistics import combine, measure
from ..gradients.window import Window
from ..log import warn
from ..ops.reference import STATS_COLUMNS
from ..reduction.slot import Slot
from ..settings import BLOCK, MonitorSettings
from .log_file import LogFile
from .noise import NoiseScale, sum_of_squared_shares
from .records import FIRST_DETAIL, Record


class Recorder:
    def __init__(self, settings: MonitorSettings, window: Window, catalog: Catalog, engine: Any) -> None:
        self._every, self._window, self._engine = settings.every, window, engine
        try:
            selected = None if settings.select is None else catalog.many(settings.select)
        except ArgumentError as error:
            raise ConfigError(f'Config key "{BLOCK}.monitor.select": {error}') from error
        self._selected = None if selected is None else {id(param) for param in selected.values()}
        self._slots: list[Slot] = []
        rank = torch.distributed.get_rank()
        self._file = None if settings.path is None else LogFile(_path_for(Path(settings.path), rank))
        self.listeners: list[Callable[[Record], None]] = []
        if rank == 0 and engine.monitor.enabled:
            self.listeners.append(self._tell_deepspeed)

    def is_due(self, step: int) -> bool:
        return step % self._every == 0

    def record(self, step: int, examination: Examination, nonfinite: list[NonFinite], is_overflow: bool) -> None:
        if examination.slots != self._slots:
            self._lay_out(examination.slots)
        columns = self._measure(examination)
        if not self._own:
            return
        window, scale = self._window, self._window.storage.loss_scale()
        squares, total, largest, zeros, spoiled, pieces, weights = columns[self._own].T
        zeros -= self._paddings
        with numpy.errstate(all="ignore"):
            if examination.is_finite:
                shares = sum_of_squared_shares(window.synced_at, self._ranks)
                unedited = numpy.array([self._slots[i] not in window.hooks.edited for i in self._own])
                samples = window.backwards * self._engine.train_micro_batch_size_per_gpu() * self._engine.dp_world_size
                self._noise.add(squares / scale**2, pieces / scale**2, shares, unedited, samples)
            norms = numpy.sqrt(squares) / scale
            tables = {
                "norm": norms,
                FIRST_DETAIL: numpy.where(numpy.isnan(squares), numpy.nan, largest / scale),
                "mean": total / self._numels / scale,
                "zero_fraction": zeros / self._numels,
                "nonfinite_count": spoiled,
                "grad_to_weight": norms / numpy.sqrt(weights),
            }
        overall = {
            "global_norm": examination.norm / scale,
            "noise_scale": self._noise.overall(),
            "nonfinite": [record._asdict() for record in nonfinite],
            "loss_scale_overflow": is_overflow,
        }
        shown = {field: (self._names, values[self._shown].tolist()) for field, values in tables.items()}
        by_layer = self._noise.by_layer()
        shown["layer_noise_scale"] = (self._layer_names, [by_layer[i] for i in self._shown_layers])
        self._emit(Record(step, overall, shown))

    def _lay_out(self, slots: list[Slot]) -> None:
        """The first rank of each group reports, so each part of a model-parallel model has one writer."""
        self._slots = slots
        self._position = {slot: i for i, slot in enumerate(slots)}
        self._own = [i for i, slot in enumerate(slots) if slot.channel.rank == 0]
        own = [slots[i] for i in self._own]
        self._shown = [i for i, slot in enumerate(own) if self._selected is None or id(slot.param) in self._selected]
        self._names = tuple(own[i].name for i in self._shown)
        self._numels = numpy.array([slot.numel for slot in own], dtype=numpy.float64)
        is_padded = [slot.placement is None and not slot.replicated for slot in own]
        self._paddings = numpy.array([slot.chunk * slot.channel.size - slot.numel for slot in own]) * is_padded
        self._ranks = numpy.array([slot.channel.size for slot in own], dtype=numpy.float64)
        self._noise = NoiseScale([_layer_of(slot.name) for slot in own])
        shown_layers = set(map(_layer_of, self._names))
        self._shown_layers = [i for i, layer in enumerate(self._noise.layers) if layer in shown_layers]
        self._layer_names = tuple(self._noise.layers[i] for i in self._shown_layers)

    def _measure(self, examination: Examination) -> Any:
        """Per slot: the statistics, then the sums of squares of its unreduced pieces and of its weights."""
        window, slots, table = self._window, self._slots, examination.table
        if table.shape[1] < len(STATS_COLUMNS):  # a record out of turn
            table = measure([slot.store for slot in slots if slot.store is not None], window.wiring, detailed=True)
        if slots and slots[0].replicated:  # count one replica
            is_first = torch.tensor([slot.channel.rank == 0 for slot in slots], device=table.device)
            table = table.where(is_first[:, None], 0.0)
        pieces = table.new_zeros(len(slots))
        if sent := [reading for reading in window.reducer.ledger.readings if reading.sent]:
            positions = [self._position.get(slot, len(slots)) for reading in sent for slot in reading.slots]
            index, squares = torch.tensor(positions, device=table.device), torch.cat([r.squares for r in sent])
            pieces = table.new_zeros(len(slots) + 1).index_add_(0, index, squares)[:-1]
        if window.wiring.predivide:
            pieces *= table.new_tensor([(window.wiring.predivide / slot.divisor) ** 2 for slot in slots])
        wanted = [self._selected is None or id(slot.param) in self._selected for slot in slots]
        nothing = torch.empty(0, device=table.device)
        parts = [
            window.storage.own_weights(slot) if is_wanted else nothing
            for slot, is_wanted in zip(slots, wanted, strict=True)
        ]
        weights = measure(parts, window.wiring, detailed=False)
        return combine(slots, torch.cat([table, pieces[:, None], weights], dim=1)).numpy()

    def _emit(self, record: Record) -> None:
        if self._file is not None:
            self._file.append(record.line())
        for listener in self.listeners:
            try:
                listener(record)
            except Exception as error:  # the other ranks have gone on to the update
                warn(f"the monitor could not pass on its figures ({error!r}). Training goes on.")

    def _tell_deepspeed(self, record: Record) -> None:
        samples = self._engine.global_samples + self._engine.train_batch_size()  # as DeepSpeed counts this update
        self._engine.monitor.write_events([(tag, value, samples) for tag, value in record.figures().items()])


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _path_for(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path
