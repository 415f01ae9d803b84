"""vLLM's whole GPU worker on its CUDA platform, with kernels that compute nothing.

`host` checks the numbers of a split step. This checks the Python around them, from `init_device`
to graph replay. It runs in other processes, on pretended GPUs, since it rewires torch and vLLM.
Nothing is compiled, and a captured graph holds nothing, so its replay is only counted.
"""
