# The resource's name (rdma/ib here), the adapters and the interface differ between clusters.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources/requests/rdma~1ib
  value: "1"
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources/limits/rdma~1ib
  value: "1"
# RDMA pins the memory that it registers.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/securityContext/capabilities
  value: {add: [IPC_LOCK]}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: NVSHMEM_IB_ENABLE_IBGDA, value: "1"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: NCCL_IB_HCA, value: mlx5}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: NCCL_SOCKET_IFNAME, value: eth0}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: GLOO_SOCKET_IFNAME, value: eth0}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME, value: eth0}
