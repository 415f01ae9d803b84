apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: serve.yaml
  - path: workers.yaml
    target: {kind: RayService}
  # A volume that one node holds would keep the second cluster of an upgrade from starting.
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: thinkserve-models}
