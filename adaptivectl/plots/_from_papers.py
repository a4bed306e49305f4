"""What the manual shows under `ac.plots`, and belongs to one paper."""

from ..papers._estimate_plot import estimate_over_map as estimate_over_map
