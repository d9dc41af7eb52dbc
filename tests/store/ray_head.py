"""A Ray cluster of two CPUs on loopback. It prints its address, and lives until stdin closes."""

import sys

import ray
import ray._private.node

# Even with the dashboard and usage reports off, that process asks cloud metadata addresses.
ray._private.node.Node.start_api_server = lambda *_, **__: None
cluster = ray.init(
    "local",
    num_cpus=2,
    num_gpus=0,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1",
)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
