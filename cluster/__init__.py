"""The engines, the routing to them, and the Controller."""

from cluster import collector

collector.collect_rarely_in_a_ray_worker()
