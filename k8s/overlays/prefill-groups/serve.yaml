# DeepSeek-R1 on three nodes of eight H200s joined by InfiniBand. Two decode, and one prefills.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: thinkserve
spec:
  serveConfigV2: |
    applications:
      - name: thinkserve
        import_path: deployments:app
        args:
          model: deepseek-ai/DeepSeek-R1
          device: gpu
          engine:
            data_parallel_size: 16
            enable_expert_parallel: true
            # The prefill group gets deepep_high_throughput, and vLLM's token budget for that.
            all2all_backend: deepep_low_latency
            # Read docs/guides/microbatches.md before you raise this.
            ubatch_size: 2
            max_model_len: 65536
            max_num_seqs: 128
            max_num_batched_tokens: 256
            # The default, 512, is out of this budget's reach.
            dbo_prefill_token_threshold: 128
            reasoning_parser: deepseek_r1
          prefill:
            groups: 1
            engine:
              data_parallel_size: 8
          adaptive_compute:
            enabled: true
          gateway:
            ingress: pod
            replicas: 2
            max_replicas: 8
