"""`python two_nodes.py CONFIG`: run a Serve config on two Ray nodes of this machine."""

import subprocess
import sys

from deployments.local.loopback import stay_on_this_machine

stay_on_this_machine()

from ray.cluster_utils import Cluster  # noqa: E402

cluster = Cluster()
# Each Engine takes one "rank". The larger node holds the first group; the second straddles both.
cluster.add_node(num_cpus=1, resources={"rank": 1}, include_dashboard=False)
cluster.add_node(num_cpus=1, resources={"rank": 3})
cluster.wait_for_nodes()
serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
subprocess.run([*serve, "run", sys.argv[1], "--address", cluster.address], check=True)
