"""The control law, with whatever it learns or filters."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from .._errors import InputError
from ._part import Part, check_shape
from ._resets import Reset
from ._update import mean_rate
from .waveforms import Waveform


class Action(NamedTuple):
    """What a law returns.

    **Attributes:** `u`, the command; `rate`, the rate of the controller's state, with the same
    structure as that state; `signals`, named quantities for plots and metrics.
    """

    u: Array
    rate: PyTree = None
    signals: Mapping[str, Array] = {}


class Task(NamedTuple):
    """Work that a sampled law does at a slower rate.

    **Attributes:** `every`, the number of samples from one run to the next; `to`, the new state,
    or a dictionary of those of its parts that change.
    """

    every: Any
    to: PyTree


class Controller(Part):
    """A control law. A subclass gives `law` and, if it has a state, `initial_state`.

    ```python
    class HighGain(ac.Controller):
        rate: float = 1.0

        def initial_state(self, t, x, r):
            return {"gain": 0.0}

        def law(self, t, x, state, r):
            return ac.Action(u=-state["gain"] * x[0], rate={"gain": self.rate * x[0] ** 2})
    ```

    In every method `x` is the plant's measured outputs, which by default are its state, and `r`
    is the reference: `r(t)` is its value and `r.derivative(t, order)` a derivative. With no
    reference, `r(t)` is one zero.
    """

    def initial_state(self, t: Array, x: Float[Array, " outputs"], r: Waveform) -> PyTree:
        """The state at the start: an array, or a dictionary of arrays. None means no state."""
        return None

    @abc.abstractmethod
    def law(
        self, t: Array, x: Float[Array, " outputs"], state: PyTree, r: Waveform
    ) -> Action | Array:
        """The command and the rate of the state. A law with no state may return just `u`."""

    def tasks(
        self, t: Array, x: Float[Array, " outputs"], state: PyTree, r: Waveform
    ) -> Sequence[Task]:
        """What runs less often than each sample. Those that are due run in turn, before `law`, and
        each sees the state that the last one left. All run at the first sample.
        """
        return ()

    def limited(self, minimum: Array | None, maximum: Array | None) -> "Controller":
        """This law for an actuator with these limits, if it has a use for them, as anti-windup
        does. Either may be None. By default, itself.
        """
        return self

    def holding(self, state: PyTree, u: Float[Array, " inputs"]) -> PyTree:
        """A first guess at the state that rests and gives the command `u`, for a loop that starts
        in trim. By default, `state`.
        """
        return state

    def sampled(self, sample_time: Array) -> "Controller":
        """This law as a processor runs it, if that needs other numbers. By default, itself."""
        return self

    def next_state(
        self, t: Array, x: Float[Array, " outputs"], state: PyTree, r: Waveform, sample_time: Array
    ) -> PyTree:
        """The state one sample later, on sampled hardware.

        By default, whatever is linear in the state with constant coefficients, as a filter is, is
        stepped exactly for a held input. The rest takes a forward Euler step.
        """
        flat, unravel = ravel_pytree(state)
        if not flat.size:
            return state

        def rate(flat: Array, inputs: tuple[Array, Array], parts: Any) -> Array:
            law, r = parts
            return ravel_pytree(law.act(*inputs, unravel(flat), r).rate)[0]

        return unravel(flat + sample_time * mean_rate(rate, flat, (t, x), (self, r), sample_time))

    def euler_step(
        self, t: Array, x: Float[Array, " outputs"], state: PyTree, r: Waveform, sample_time: Array
    ) -> PyTree:
        """The state after a forward Euler step, which `next_state` may return."""
        rate = self.act(t, x, state, r).rate
        return jax.tree.map(lambda value, slope: value + sample_time * slope, state, rate)

    def resets(
        self, t: Array, x: Float[Array, " outputs"], state: PyTree, r: Waveform
    ) -> Sequence[Reset]:
        """Jumps in the state, as in a relay with hysteresis or a reset integrator."""
        return ()

    def tracking_error(
        self, t: Array, x: Float[Array, " outputs"], state: PyTree, r: Waveform
    ) -> Array | None:
        """The error that convergence is judged by, for a law that follows a reference model.

        None means the loop's own: the leading outputs minus the reference or, with no
        reference, the state minus the target.
        """
        return None

    def act(self, t: Array, x: Float[Array, " outputs"], state: PyTree, r: Waveform) -> Action:
        """`law`, as a checked `Action` whose `u` is a vector. For callers, not for overriding."""
        action = self.law(t, x, state, r)
        name = type(self).__name__
        if not isinstance(action, Action):
            if isinstance(action, tuple) or action is None:
                raise InputError(f"{name}.law returned {type(action).__name__}. Return an Action.")
            action = Action(action)
        rate = shaped_like(f"The rate from {name}.law", action.rate, state)
        signals = {key: jnp.asarray(value, float) for key, value in action.signals.items()}
        return Action(jnp.atleast_1d(jnp.asarray(action.u, float)), rate, signals)


def as_state(tree: PyTree) -> PyTree:
    """`tree` with each number or list of numbers as a floating array."""
    return jax.tree.map(
        lambda v: jnp.asarray(v, float), tree, is_leaf=lambda v: isinstance(v, list)
    )


def shaped_like(label: str, tree: PyTree, state: PyTree) -> PyTree:
    """`tree` as arrays, refused unless it has the structure and the shapes of `state`."""
    tree = as_state(tree)
    if jax.tree.structure(tree) != jax.tree.structure(state):  # type: ignore[operator]
        given, wanted = (jax.tree.map(jnp.shape, t) for t in (tree, state))
        raise InputError(f"{label} has shapes {given}. Give those of `initial_state`: {wanted}.")
    for value, like in zip(jax.tree.leaves(tree), jax.tree.leaves(state), strict=True):
        check_shape(label, value, like.shape, why="that of the controller's state")
    return tree
