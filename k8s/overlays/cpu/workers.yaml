- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 20Gi}
    limits: {cpu: "8", memory: 20Gi}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: NVIDIA_VISIBLE_DEVICES, value: void}
- op: remove
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
  value:
    name: models
    emptyDir: {sizeLimit: 10Gi}
# A CPU engine reserves next to nothing, so no group would ever ask for a second pod.
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 1}
- {op: remove, path: /spec/rayClusterConfig/enableInTreeAutoscaling}
- {op: remove, path: /spec/rayClusterConfig/autoscalerOptions}
