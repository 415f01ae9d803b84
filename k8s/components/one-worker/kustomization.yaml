# For a cluster with no ReadWriteMany storage. It allows one worker pod, so it cannot scale.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/accessModes, value: [ReadWriteOnce]}
  - target: {kind: RayService}
    patch: |
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 1}
