"""What a closed loop holds, for the code that `ClosedLoop` itself calls."""

from typing import Any, Protocol

from ._controller import Controller
from ._hardware import Hardware
from ._plant import Plant
from ._trim import Trim
from .waveforms import Waveform


class Wiring(Protocol):
    plant: Plant
    controller: Controller | None
    reference: Waveform | None
    target: Any
    disturbance: Waveform | None
    hardware: Hardware
    trim: Trim | None
