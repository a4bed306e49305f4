"""What the manual shows under `ac.studies`, and belongs to one paper."""

from ..papers._comparison import Claim as Claim
from ..papers._comparison import Verdict as Verdict
from ..papers._reproduce import PAPERS as PAPERS
from ..papers._reproduce import reproduce as reproduce
from ..papers._vehicle_loops import morphing_aircraft_loop as morphing_aircraft_loop
from ..papers._vehicle_loops import omni_robot_loop as omni_robot_loop
