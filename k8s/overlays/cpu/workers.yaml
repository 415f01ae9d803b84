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
