"""The engines, the routing to them, and the Controller."""

import thinkserve.release.old_imports  # noqa: F401
