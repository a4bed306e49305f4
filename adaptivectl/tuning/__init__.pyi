from ._gradient import gradient as gradient
from ._result import Iteration as Iteration
from ._result import Tuned as Tuned
from ._trade_off import trade_off as trade_off
from ._tune import tune as tune
