# A 32B reasoning model across four GPUs of 40 GB or more, all in one pod.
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
          model: deepseek-ai/DeepSeek-R1-Distill-Qwen-32B
          device: gpu
          engine:
            tensor_parallel_size: 4
            max_model_len: 32768
            reasoning_parser: deepseek_r1
          adaptive_compute:
            enabled: true
          gateway:
            ingress: pod
