- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
