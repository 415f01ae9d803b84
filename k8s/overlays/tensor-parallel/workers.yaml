- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
    limits: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
