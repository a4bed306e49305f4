from ._cart_pendulum import CartPendulum as CartPendulum
from ._integrator_chain import IntegratorChain as IntegratorChain
