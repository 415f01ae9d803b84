# A small MoE model on two expert-parallel ranks with two microbatches, and no GPU.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: thinkserve
spec:
  # Spare CPUs are easy to find, so an upgrade starts a new cluster and then moves the traffic.
  upgradeStrategy:
    type: NewCluster
  # Streams on the old cluster get this long before its pods are told to stop.
  rayClusterDeletionDelaySeconds: 300
  serveConfigV2: |
    applications:
      - name: thinkserve
        import_path: deployments:app
        args:
          model: ibm-granite/granite-3.1-1b-a400m-instruct
          device: cpu
          engine:
            data_parallel_size: 2
            enable_expert_parallel: true
            ubatch_size: 2
            # vLLM's thresholds suit batches that a CPU never reaches.
            dbo_decode_token_threshold: 4
            dbo_prefill_token_threshold: 16
          gateway:
            ingress: pod
