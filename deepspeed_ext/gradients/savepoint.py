"""A copy of a window's gradients, to go back to."""

import copy

import torch

from .window import Contents, Window


class Savepoint:
    """It holds what this rank holds, so neither making it nor using it communicates."""

    @torch.inference_mode(False)
    def __init__(self, window: Window) -> None:
        window.take_back()
        local, reduced = window.reducer.local, window.reducer.reduced
        self._window = window
        self._local = {each: held.clone() for each in window.layouts if (held := local.get(each)) is not None}
        self._reduced = {layout: store * reduced.factor for layout, store in reduced.filled(window.layouts).items()}
        self._backwards, self._synced_at = window.backwards, list(window.synced_at)
        self._edited, self._used = set(window.hooks.edited), reduced.used
        self._readings = {
            key: copy.deepcopy(reading, {id(reading.layouts): reading.layouts})
            for key, reading in local.readings.items()
        }

    @torch.inference_mode(False)
    @torch.no_grad()
    def add_to_window(self) -> None:
        """As passes that came before the window's own."""
        window = self._window
        local, reduced = window.reducer.local, window.reducer.reduced
        with window.borrow_grads():
            for layout, held in self._local.items():
                local.for_writing(layout).add_(held)
            reduced.provide(list(self._reduced))
            for layout, saved in self._reduced.items():
                store = window.storage.stores[layout]
                reduced.put(layout, store.copy_(saved) if reduced.get(layout) is None else store.add_(saved))
        reduced.used |= self._used
        if self._reduced:
            window.storage.publish()
        for key, reading in self._readings.items():
            if local.readings.setdefault(key, reading) is not reading:
                local.readings[key].squares += reading.squares
        window.hooks.edited.update(self._edited)
        window.synced_at = [*self._synced_at, *(count + self._backwards for count in window.synced_at)]
        window.backwards += self._backwards
        is_unreduced = self._local or not self._reduced or window.contents is Contents.UNREDUCED
        window.contents = Contents.UNREDUCED if is_unreduced else Contents.REDUCED
