import thinkserve.release.old_imports  # noqa: F401
