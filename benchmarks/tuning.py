"""What `tune` achieves from the single-neuron paper's gains, and with a 1,045-weight network."""

from harness import machine, timed  # isort: skip

import resource

import equinox as eqx
import jax
import jax.numpy as jnp

import adaptivectl as ac


class Neural(ac.Controller):
    network: eqx.nn.MLP

    def law(self, t, x, state, r):
        return jnp.tanh(self.network(x))


def network():
    layers = eqx.nn.MLP(4, 1, width_size=29, depth=2, activation=jnp.tanh, key=jax.random.key(0))
    loop = ac.ClosedLoop(ac.plants.CartPendulum(), Neural(layers))
    starts = ac.Box(z1=(-0.5, 0.5), z2=(-0.1, 0.1), w1=(-0.2, 0.2), w2=(-0.1, 0.1), samples=16)
    cost = ac.metrics.ise("x") + ac.metrics.ise("u")
    return ac.tune(loop, starts, t1=10, cost=cost, wrt="controller.network")


def effort():
    neuron = ac.controllers.SingleNeuron(c=[40, 5, 1, 1], eta=50)
    loop = ac.ClosedLoop(ac.plants.CartPendulum(), neuron)
    limits = {"settling": (ac.metrics.settling_time("x", band=0.01), 29)}
    return ac.tune(loop, t1=60, cost=ac.metrics.itse("u"), wrt="controller", limits=limits)


def region():
    neuron = ac.controllers.SingleNeuron(c=[1, 0.5, 0.5], eta=10)
    loop = ac.ClosedLoop(ac.plants.IntegratorChain(order=3), neuron)
    starts = ac.Box(x1=(-3, 3), x2=(-3, 3), x3=(-3, 3), samples=512)
    held_out = starts.redrawn(20_000, seed=1)
    return ac.tune(
        loop, starts, t1=60, cost="region", wrt="controller", held_out=held_out, escape=1000
    )


if __name__ == "__main__":
    print(machine(), end="\n\n")
    for case in (network, effort, region):
        tuned, seconds = timed(case)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{case.__name__}: {seconds:.1f} s with compiling, {peak:.2f} GB at most so far")
        print(tuned, "On the tuning starts", tuned.training.to_dataframe().T, sep="\n", end="\n\n")
