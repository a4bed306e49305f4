from ._estimate import estimate_over_map as estimate_over_map
from ._metric_curves import metric_curves as metric_curves
from ._region_map import region_map as region_map
from ._responses import overlay as overlay
from ._responses import trajectory as trajectory
from ._style import save_figure as save_figure
