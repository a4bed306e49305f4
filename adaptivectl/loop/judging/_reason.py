"""The engine's causes for stopping, in the terms of a loop."""

import enum

from ...engine import Stop


class Reason(enum.IntEnum):
    """Why a run ended before `t1`. `NONE` means that it did not."""

    NONE = Stop.NONE.value
    ESCAPED = Stop.ESCAPED.value
    LIMIT = Stop.LIMIT.value
    NAN = Stop.NAN.value
    STEP_TOO_SMALL = Stop.STEP_TOO_SMALL.value
    STEP_LIMIT = Stop.STEP_LIMIT.value
    CHATTERING = Stop.CHATTERING.value
    REPELLING = Stop.REPELLING.value
    ENDLESS_RESETS = Stop.ENDLESS_RESETS.value
    DELAY_LINE_FULL = Stop.MEMORY_FULL.value

    @property
    def description(self) -> str:
        """The reason in words, with its remedy."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Reason.NONE: "the run reached t1",
    Reason.ESCAPED: "the state grew without bound, or its norm passed `escape`",
    Reason.LIMIT: "the plant broke a limit that it declares",
    Reason.NAN: "the model gave NaN or infinity; check its roots, logarithms and divisions",
    Reason.STEP_TOO_SMALL: "the step shrank to nothing, as it does at a singularity",
    Reason.STEP_LIMIT: "the solver ran out of steps; raise `max_steps` or loosen `rtol`",
    Reason.DELAY_LINE_FULL: (
        "the signal changed too often within one delay for the delay line to hold; raise "
        "Hardware's `queue` above 1,024, or loosen `rtol`"
    ),
    Reason.CHATTERING: (
        "the loop is chattering on a switch that it cannot slide along; give it a sample time, "
        "or replace the switch by a boundary layer such as tanh(s / width)"
    ),
    Reason.REPELLING: (
        "the run starts on a switch that repels on both sides, so it has no unique solution; "
        "start it to one side, or check the sign of the switch"
    ),
    Reason.ENDLESS_RESETS: (
        "a reset fires for ever at one instant; make its `to` take the state away from `when`"
    ),
}
