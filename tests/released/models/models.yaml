max-model-len: 8192
hf-overrides: {a: 1, b: 2}
enable-adaptive-compute: true
models:
  big:
    model: Qwen/Qwen3-30B-A3B
    engine: {data_parallel_size: 4, served_model_name: [large]}
    hf-overrides.a: 3
  Qwen/Qwen3.5-9B:
    groups: 0
    max-model-len: null
    adaptive_compute: {enabled: false}
