"""Dynamic loss scaling for fp16."""

from typing import Any

import numpy as np

from cuaccum.arguments import count, number
from cuaccum.arrays import Array, address, view
from cuaccum.backend import Backend, backend_for, to_device
from cuaccum.tables import Table

_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)  # from zero, a scale could never grow again
STREAKS = ("clean_steps", "overflowed_steps")


class LossScaler:
    """A loss scale, which the optimizer that it is given to divides out and adjusts in its step.

    The scale is multiplied by `growth_factor` after `growth_interval` clean steps in a row, and by
    `backoff_factor` after `backoff_interval` overflows in a row. It stays finite, and at least
    `min_scale`.
    """

    __slots__ = ("_scale", "_streaks", "settings", "taken", "was_read")  # so that no other is set

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        growth_interval: int = 2000,
        backoff_factor: float = 0.5,
        backoff_interval: int = 1,
        min_scale: float = 1.0,
    ) -> None:
        self.settings = {
            "growth_factor": number("growth_factor", growth_factor, "[1, inf)"),
            "growth_interval": count("growth_interval", growth_interval),
            "backoff_factor": number("backoff_factor", backoff_factor, "(0, 1]"),
            "backoff_interval": count("backoff_interval", backoff_interval),
            "min_scale": max(number("min_scale", min_scale, "[0, inf)"), _SMALLEST_SCALE),
        }
        if number("init_scale", init_scale, "(0, inf)") < self.settings["min_scale"]:
            raise ValueError(f"init_scale must be at least min_scale={min_scale}, not {init_scale}")
        self._scale: Array = np.array(init_scale, np.float32)
        self._streaks: Array = np.zeros(2, np.int64)  # clean and overflowed steps in a row
        self.taken = self.was_read = False

    @property
    def scale(self) -> Array:
        """A 0-d fp32 array on its optimizer's device. Multiply the loss by it."""
        self.was_read = True
        return self._scale

    @scale.setter
    def scale(self, value: Array) -> None:
        if value is not self._scale:  # `scaler.scale *= 2` assigns the same array
            raise AttributeError("scale cannot be replaced: write with scaler.scale[...] = value")

    def attach(self, backend: Backend) -> None:
        """For the optimizer that takes it: move to its device."""
        device = view("scale", self._scale).device
        if device != backend.index:
            hosts = map(backend_for(device).download, (self._scale, self._streaks))
            self._scale, self._streaks = [to_device(backend, host) for host in hosts]
            self.was_read = False  # what was read before will not follow
        self.taken = True

    def describe(self, decision: Table) -> None:
        """Fill in its part of a step's decision."""
        decision["scale"], decision["streaks"] = address(self._scale), address(self._streaks)
        for name, value in self.settings.items():
            decision[name] = value

    def read(self, backend: Backend | None = None) -> dict[str, Any]:
        """Its saved form."""
        backend = backend or backend_for(view("scale", self._scale).device)
        streaks = zip(STREAKS, backend.download(self._streaks).tolist(), strict=True)
        return {"scale": float(backend.download(self._scale)), **dict(streaks), **self.settings}

    def write(self, backend: Backend, saved: dict[str, Any]) -> None:
        """Take a saved form, in place."""
        backend.upload(self._scale, np.array(saved["scale"], np.float32))
        backend.upload(self._streaks, np.array([saved[name] for name in STREAKS], np.int64))
        self.settings = {name: saved[name] for name in self.settings}
