# The base holds CUDA, torch, vLLM and a build of DeepEP. The head and CPU-only pods run it too.
FROM vllm/vllm-openai:v0.35.0

# wget is for KubeRay's default readiness probe; the providers let libibverbs open RDMA devices.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers wget \
    && rm -rf /var/lib/apt/lists/*

# Not from requirements.lock: DeepEP was compiled against the base's own torch, NCCL and NVSHMEM.
# A NIXL in the base was chosen for its vLLM and CUDA, so ours goes in only if there is none.
RUN --mount=type=bind,target=/src \
    extra=$(uv pip show --system --quiet nixl > /dev/null || echo '[nixl]') \
    && uv pip install --system --no-cache --compile-bytecode "/src$extra" \
    && python3 -c "import importlib.util as u; assert u.find_spec('deep_ep'), 'no DeepEP'" \
    && python3 -c "from importlib.metadata import version; from packaging.version import Version; \
assert Version(version('nixl')) >= Version('1.5.0'), 'NIXL is too old for vLLM'"

# Without this file a Ray head asks the cloud metadata addresses where it runs.
RUN echo '{}' > /root/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1

# KubeRay supplies `ray start`. The base would run `vllm serve`.
ENTRYPOINT []
CMD ["thinkserve", "--help"]
