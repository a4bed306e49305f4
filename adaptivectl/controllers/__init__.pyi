from ._single_neuron import SingleNeuron as SingleNeuron
from ._state_feedback import StateFeedback as StateFeedback
