from ._storage import as_dataset as as_dataset
from ._storage import write_atomically as write_atomically
from ._tables import kind_of as kind_of
from ._tables import measures as measures
from ._tables import swept_dimensions as swept_dimensions
from ._tables import telling_format as telling_format
