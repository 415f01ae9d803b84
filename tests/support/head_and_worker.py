"""`python head_and_worker.py CONFIG CACHE [--head-cpus=N]`: run a Serve config as on Kubernetes.

By default the head offers no CPUs, and only the worker node has CACHE as its Hub cache.
"""

import os
import subprocess
import sys

from deployments.local.loopback import stay_on_this_machine

stay_on_this_machine()

from ray.cluster_utils import Cluster  # noqa: E402

head_cpus = int(sys.argv[3].removeprefix("--head-cpus=")) if sys.argv[3:] else 0
cluster = Cluster()
cluster.add_node(num_cpus=head_cpus, include_dashboard=False)
heads_environment = dict(os.environ)
os.environ["HF_HUB_CACHE"] = sys.argv[2]
cluster.add_node(num_cpus=1)
cluster.wait_for_nodes()
serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
subprocess.run([*serve, "run", sys.argv[1], "--address", cluster.address], env=heads_environment)
