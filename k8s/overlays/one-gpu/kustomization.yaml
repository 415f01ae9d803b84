apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: serve.yaml
  - path: workers.yaml
    target: {kind: RayService}
