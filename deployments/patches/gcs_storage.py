"""Find out whether the GCS can come back after it dies. Only a usage tag of the head says so."""

from ray._common.usage import usage_constants
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_TIMEOUT_S = 60


async def is_only_in_memory() -> bool:
    """The head stores the tag whether or not it reports usage. In doubt, the answer is no."""
    storage = await internal_kv_get_gcs_client().async_internal_kv_get(
        f"{usage_constants.EXTRA_USAGE_TAG_PREFIX}gcs_storage".encode(),
        namespace=usage_constants.USAGE_STATS_NAMESPACE.encode(),
        timeout=_TIMEOUT_S,
    )
    return storage == b"memory"
