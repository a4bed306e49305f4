from .tune._result import Iteration as Iteration
from .tune._result import Tuned as Tuned
