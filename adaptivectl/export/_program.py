"""A law as the compiler's graph: what it reads, and what it works out."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from .._errors import InputError, unknown
from ..compiler import Unsupported
from ..compiler.targets.c import Level, Node, Reading, Tidying, flat, needed
from ._law import BUILD_IT_IN, SAMPLE_TIME, Law, named_memory


class Program:
    """Each attribute that stands for numbers is an array of nodes.

    **Attributes:** the inputs `parameters` (by path: those that the law reads and that can
    change), `number`, `state` (by name), `measured` and `reference`; the results `idle` and
    `first_state`, from before the first sample, and `command` and `next_state`; `fixed`, the paths
    of the parameters that became constants.
    """

    def __init__(self, law: Law, fixed: Sequence[str] = ()) -> None:
        self.law = law
        if isinstance(fixed, str) or not np.iterable(fixed):
            raise InputError(f"fixed is {fixed!r}. Give a list of paths, such as ['controller.q'].")
        for path in fixed:
            if not isinstance(path, str) or path not in law.parameters:
                raise unknown("parameter in fixed", path, law.parameters)
        start, step, shapes = law.traced()
        try:
            with law.in_precision():
                self._read(start, step, shapes, {*fixed, SAMPLE_TIME})
        except Unsupported as obstacle:
            raise refusal(law, obstacle) from None
        for path in (*self.parameters, *self.fixed, SAMPLE_TIME):
            self._check_range(path)

    def _read(self, start: Any, step: Any, shapes: Any, fixed: set[str]) -> None:
        law = self.law
        reading = Reading(
            list(law.parameters.values()),
            [k for k, path in enumerate(law.parameters) if path in fixed],
        )
        parameters = dict(zip(law.parameters, reading.parameters, strict=True))
        given = [reading.inputs(like, Level.STEP) for like in law.readings()]
        number = reading.inputs(law.real.type(0), Level.STEP)
        state = [reading.inputs(like, Level.STEP) for like in jax.tree.leaves(shapes)]
        idle, *first = reading.call(start, [*reading.parameters, *given])
        command, *following = reading.call(step, [*reading.parameters, number, *state, *given])

        known, consumed = reading.worked_out()
        for path in (list(parameters)[position] for position in consumed):
            fixed.add(path)
            known |= dict(zip(parameters[path].flat, law.parameters[path].flat, strict=True))
        tidying = Tidying(reading.origins, known, law.real)
        self.graph, self.origins = tidying.graph, tidying.origins
        tidying.include(
            flat([*reading.parameters, number, *given, *state, idle, *first, command, *following])
        )
        copy = tidying.copy_of
        names = list(named_memory(shapes))
        self.state, self.first_state, self.next_state = (
            {name: copy(array) for name, array in zip(names, arrays, strict=True) if array.size}
            for arrays in (state, first, following)
        )
        self.number, self.idle, self.command = map(copy, (number, idle, command))
        self.measured, rows, probe = map(copy, given)
        read = inputs_of(self.results)
        if probe.item() in read:
            raise InputError(
                f"{law.name} reads the reference at a time other than that of the sample, which a "
                f"caller cannot supply. {BUILD_IT_IN}"
            )
        orders = [k for k, row in enumerate(rows) if not read.isdisjoint(row)]
        self.reference = rows[: max(orders, default=0) + 1].ravel()
        self.fixed = sorted(fixed - {SAMPLE_TIME})
        self.parameters = {
            path: nodes
            for path, nodes in zip(parameters, map(copy, parameters.values()), strict=True)
            if not read.isdisjoint(nodes.flat)
        }

    @property
    def results(self) -> list[Node]:
        return flat(
            [self.idle, *self.first_state.values(), self.command, *self.next_state.values()]
        )

    def _check_range(self, path: str) -> None:
        value, limits = np.abs(np.asarray(self.law.loop.parameters[path])), np.finfo(self.law.real)
        largest = float(value[np.isfinite(value)].max(initial=0))
        if largest and not float(limits.tiny) <= largest <= float(limits.max):
            raise InputError(
                f"{path} has a size of {largest:g}, which {self.law.real} cannot hold. Give "
                'precision="float64", or use other units.'
            )


def inputs_of(roots: Iterable[Node]) -> set[Node]:
    return set(needed(roots, Level.SHARED)[1])


def refusal(law: Law, obstacle: Unsupported) -> InputError:
    return InputError(
        f"{law.name} cannot be exported: the compiler cannot take {obstacle}. Write it in "
        "jax.numpy, with loops of a fixed length."
    )
