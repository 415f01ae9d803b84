"""`python -m tests.rehearsal.cluster CONFIG`: a Serve config on the nodes that `k8s/` lays out.

The head has no GPU and offers no CPUs. Each of two workers has all of the rehearsal's GPUs. As the
nodes share one address, each worker's proxy has a port of its own.
"""

import os
import subprocess
import sys
from unittest.mock import patch

from deployments.local.loopback import stay_on_this_machine
from tests.support.server import free_port

stay_on_this_machine()

from ray.cluster_utils import Cluster  # noqa: E402

_NO_GPUS = {"PRETEND_GPU_COUNT": "0", "RAY_OVERRIDE_RESOURCES": "{}"}

cluster = Cluster()
with patch.dict(os.environ, _NO_GPUS | {"PRETEND_NODE": "head"}):
    cluster.add_node(num_cpus=0, num_gpus=0, include_dashboard=False)
for name in ("a", "b"):
    with patch.dict(
        os.environ, PRETEND_NODE=name, RAY_SERVE_WORKER_PROXY_HTTP_PORT=str(free_port())
    ):
        cluster.add_node(num_gpus=int(os.environ["PRETEND_GPU_COUNT"]))
cluster.wait_for_nodes()
command = ["serve", "run", sys.argv[1], "--address", cluster.address]
subprocess.run(command, env=os.environ | _NO_GPUS, check=True)
