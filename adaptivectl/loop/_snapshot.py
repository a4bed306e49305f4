"""Everything that can be seen of a loop at one time, by name."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from .._errors import InputError, unknown
from ._parameters import check_index, split_index


class Names(NamedTuple):
    states: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Snapshot(eqx.Module):
    """A loop at time `t`, or at many times along the leading axis.

    `snapshot[name]` gives a state, an input, an output, a part of the controller's state or a
    signal, or an element of one, such as "error[0]". "state", "input" and "output" are the whole
    vectors. So are "x" and "u", unless the plant uses those names itself. A part of the
    controller's state whose name is taken is found with the prefix "controller_".
    """

    t: Array
    x: Array
    u: Array
    outputs: Array
    controller_state: PyTree
    signals: dict[str, Array]
    names: Names = eqx.field(static=True)

    def _places(self) -> dict[str, tuple[Array, tuple[int, ...]]]:
        whole = {"x": self.x, "u": self.u, "state": self.x, "input": self.u, "output": self.outputs}
        parts = named_parts(self.controller_state)
        named = whole | {f"controller_{k}": v for k, v in parts.items()} | parts | self.signals
        places: dict[str, tuple[Array, tuple[int, ...]]] = {k: (v, ()) for k, v in named.items()}
        for names, vector in zip(self.names[::-1], (self.outputs, self.u, self.x), strict=True):
            places |= {name: (vector, (position,)) for position, name in enumerate(names)}
        return places

    def __getitem__(self, name: str) -> Array:
        places = self._places()
        base, index = (name, ()) if name in places else split_index(name)
        if base not in places:
            raise unknown("signal", name, places)
        array, position = places[base]
        if index == (0,) and array.ndim == self.t.ndim + len(position):
            index = ()  # so that "u[0]" also works where the one input is itself called "u"
        check_index(name, position + index, array.shape[self.t.ndim :])
        return array[(*[slice(None)] * self.t.ndim, *position, *index)]


def check_plant_names(plant: Any) -> None:
    """Verdicts and metrics read "error", and a plant's own names would come before it."""
    for label in ("state_names", "input_names", "output_names"):
        if "error" in getattr(plant, label):
            raise InputError(
                f"{type(plant).__name__}'s {label} holds 'error', which is the name of what the "
                "loop is judged by. Give yours another, such as 'e'."
            )


def check_signal_names(part: Any, names: Iterable[str], also_taken: Iterable[str]) -> None:
    """Refuse a signal that would take the place of one that the loop itself reads."""
    for name in sorted(set(names) & {"error", "command", *also_taken}):
        raise InputError(
            f"The signal name {name!r} is taken. Give {type(part).__name__}'s signal another."
        )


def named_parts(controller_state: PyTree) -> dict[str, Array]:
    """The arrays of a controller's state by name: "w" for a lone array, or else their keys."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="_") or "w": leaf
        for path, leaf in jax.tree.leaves_with_path(controller_state)
    }
