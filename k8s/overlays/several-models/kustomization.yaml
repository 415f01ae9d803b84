apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: serve.yaml
  - path: workers.yaml
    target: {kind: RayService}
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 150Gi}
