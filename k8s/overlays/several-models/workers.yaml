# Each pod has one GPU, so a model that falls asleep leaves a whole pod for the autoscaler to remove.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 16}
