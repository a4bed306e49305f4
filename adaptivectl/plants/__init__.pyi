from ._integrator_chain import IntegratorChain as IntegratorChain
