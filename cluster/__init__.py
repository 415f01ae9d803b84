"""The engines, the routing to them, and the Controller."""

import thinkserve.release.old_imports  # noqa: F401
from cluster import collector

collector.collect_rarely_in_a_ray_worker()
