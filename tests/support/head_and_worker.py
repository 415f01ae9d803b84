"""`python head_and_worker.py CONFIG [CACHE] [--head-cpus N]`: run a Serve config as on Kubernetes.

By default the head offers no CPUs, and only the worker node has CACHE as its Hub cache.
"""

import argparse
import os
import subprocess
import sys

from deployments.local.loopback import stay_on_this_machine

stay_on_this_machine()

from ray.cluster_utils import Cluster  # noqa: E402

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("cache", nargs="?")
parser.add_argument("--head-cpus", type=int, default=0)
args = parser.parse_args()

cluster = Cluster()
cluster.add_node(num_cpus=args.head_cpus, include_dashboard=False)
heads_environment = dict(os.environ)
if args.cache:
    os.environ["HF_HUB_CACHE"] = args.cache
cluster.add_node(num_cpus=1)
cluster.wait_for_nodes()
serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
subprocess.run([*serve, "run", args.config, "--address", cluster.address], env=heads_environment)
