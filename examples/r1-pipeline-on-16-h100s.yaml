# DeepSeek-R1 as one rank on two nodes of eight H100s. Each node holds half of the layers.
# docs/guides/gpus.md compares it with other layouts.
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: thinkserve
    import_path: deployments:app
    args:
      model: deepseek-ai/DeepSeek-R1
      device: gpu
      engine:
        tensor_parallel_size: 8
        pipeline_parallel_size: 2
        nnodes: 2
