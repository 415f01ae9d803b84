# NIXL uses the RDMA device and IPC_LOCK that expert-parallel/rdma.yaml gives each worker pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../expert-parallel
patches:
  - path: serve.yaml
  - path: workers.yaml
    target: {kind: RayService}
