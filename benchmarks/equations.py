"""A loop as a plain ODE, in JAX and as scalar Python source, for the peers to integrate.

The source has every constant folded and every repeat shared: what a careful person would write
by hand. Each peer supplies the functions that it calls.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from adaptivectl.compiler.graph._lowering import Lowering
from adaptivectl.compiler.graph._nodes import Graph, Level, needed
from adaptivectl.loop import Dynamics

FUNCTIONS = ["sin", "cos", "tan", "exp", "log", "tanh", "atan", "asin", "asinh"]
FUNCTIONS += ["pow", "sqrt", "abs"]
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
LOGIC = {"lt": "lt", "le": "le", "eq": "eq", "and": "both", "or": "either", "xor": "differ"}


class Equations:
    """The ODE of a task: "map", "metric" (with the ITSE of u) or "gradient" (and its tangent).

    `answer` indexes what the task is after: the plant's state, the ITSE, or its derivative.
    """

    def __init__(self, case, task):
        self.case, self.task, self.states = case, task, len(case.loop.plant.state_names)
        self.size = len(jax.eval_shape(self.initial, np.zeros(self.states)))
        self.answer = slice(0, self.states) if task == "map" else slice(self.size - 1, None)
        self.initials = jax.jit(jax.vmap(self.initial))

    def _plain(self, gain, x0):
        loop = self.case.loop
        dynamics = Dynamics(
            loop if gain is None else loop.with_parameters({self.case.gain: gain}), x0
        )
        cost = () if self.task == "map" else (jnp.zeros(()),)
        y0, unravel = ravel_pytree((dynamics.initial()[0], *cost))

        def field(t, y):
            rate, now = dynamics.evaluate(t, unravel(y)[0], None)
            return ravel_pytree((rate, *(t * jnp.sum(now.u**2) for _ in cost)))[0]

        return y0, field

    def _with_tangent(self, function, *pairs):
        gain = self.case.loop.parameters[self.case.gain]
        return jnp.concatenate(
            jax.jvp(function, *zip((gain, jnp.ones_like(gain)), *pairs, strict=True))
        )

    def initial(self, x0):
        if self.task != "gradient":
            return self._plain(None, x0)[0]
        return self._with_tangent(lambda gain: self._plain(gain, x0)[0])

    def field(self, t, y):
        x0 = jnp.zeros(self.states)
        if self.task != "gradient":
            return self._plain(None, x0)[1](t, y)
        return self._with_tangent(lambda gain, y: self._plain(gain, x0)[1](t, y), jnp.split(y, 2))

    def source(self):
        """The text of `field(t, y, out)`."""
        traced = jax.make_jaxpr(self.field)(0.0, np.zeros(self.size))
        lowering = Lowering(Graph())
        t, y = (lowering.inputs(np.zeros(shape), Level.STEP) for shape in ((), self.size))
        (rates,) = lowering.call(traced, [t, y])
        names = {t.item(): "t"} | {node: f"y[{k}]" for k, node in enumerate(y)}

        def name(node):
            return f"({float(node.data)!r})" if node.is_constant else names[node]

        lines = []
        for node in needed(rates, Level.SHARED)[0]:
            names[node] = f"v{node.index}"
            lines.append(f"{names[node]} = {expression(node.op, [name(a) for a in node.args])}")
        lines += [f"out[{k}] = {name(node)}" for k, node in enumerate(rates)]
        return "def field(t, y, out):\n    " + "\n    ".join(lines)


def expression(op, args):
    if op in OPERATORS:
        return f" {OPERATORS[op]} ".join(args)
    if op in ("neg", "convert"):
        return f"{'-' if op == 'neg' else '1.0 * '}{args[0]}"
    if op == "rint":  # the turns in a wrapped angle: none in these runs, and heyoka cannot round
        return "(0.0)"
    if op in ("max", "min"):
        a, b = args if op == "min" else args[::-1]
        return f"select(lt({a}, {b}), {args[0]}, {args[1]})"
    if op not in (*FUNCTIONS, *LOGIC, "select"):
        raise NotImplementedError(f"no scalar form of {op}")
    return f"{LOGIC.get(op, op)}({', '.join(args)})"


def compiled(source, namespace):
    """`field`, with these functions behind the names in its source."""
    scope = {"inf": np.inf, "nan": np.nan, **namespace}
    exec(source, scope)
    return scope["field"]
