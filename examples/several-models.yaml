# A large reasoning model beside a small one that holds a GPU only while it is in use.
applications:
  - import_path: deployments:app
    args:
      adaptive_compute: {enabled: true}
      models:
        big: {model: Qwen/Qwen3-30B-A3B, engine: {data_parallel_size: 4, enable_expert_parallel: true}}
        small: {model: Qwen/Qwen3-8B, groups: 0, cluster: {max_groups: 2}}
