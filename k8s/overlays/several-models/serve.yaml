# A 30B reasoning model on one GPU of 80 GB, and a chat model that has a pod only while it is in use.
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
          device: gpu
          engine:
            max_model_len: 32768
            reasoning_parser: qwen3
          gateway:
            ingress: pod
          models:
            reasoning:
              model: Qwen/Qwen3-30B-A3B
              adaptive_compute:
                enabled: true
            chat:
              model: Qwen/Qwen3-8B
              groups: 0
              engine:
                default_chat_template_kwargs: {enable_thinking: false}
