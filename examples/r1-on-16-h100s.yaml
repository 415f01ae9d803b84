# DeepSeek-R1 as one group of 16 ranks, on two nodes of eight H100s joined by InfiniBand.
# docs/guides/gpus.md has other layouts, and says how to check one before you rent the GPUs.
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: thinkserve
    import_path: deployments:app
    args:
      model: deepseek-ai/DeepSeek-R1
      device: gpu
      engine:
        data_parallel_size: 16
        enable_expert_parallel: true
        all2all_backend: deepep_low_latency
        max_model_len: 65536
