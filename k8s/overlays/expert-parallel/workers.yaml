- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 2}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 2}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 16}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
    limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
