"""What the manual shows under `ac.analysis`, and belongs to one paper."""

from ..papers._lyapunov import EstimateCheck as EstimateCheck
from ..papers._lyapunov import LyapunovEstimate as LyapunovEstimate
from ..papers._lyapunov import lyapunov_estimate as lyapunov_estimate
from ..papers._neuron_design import RouthHurwitz as RouthHurwitz
from ..papers._neuron_design import c_from_poles as c_from_poles
from ..papers._neuron_design import routh_hurwitz as routh_hurwitz
from ..papers._neuron_design import slow_model as slow_model
from ..papers._neuron_design import smallest_learning_rate as smallest_learning_rate
