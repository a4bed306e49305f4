from .fit._result import Checked as Checked
from .fit._result import Fitted as Fitted
from .tune._result import Iteration as Iteration
from .tune._result import Tuned as Tuned
