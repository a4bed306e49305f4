from .papers import Claim as Claim
from .papers import PAPERS as PAPERS
from .papers import Verdict as Verdict
from .papers import reproduce as reproduce
