from ._kinds import figures_for as figures_for
from ._storage import as_dataset as as_dataset
from ._storage import write_atomically as write_atomically
from ._tables import TRAJECTORIES as TRAJECTORIES
from ._tables import kind_of as kind_of
from ._tables import telling_format as telling_format
