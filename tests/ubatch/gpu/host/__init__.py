"""A GPU host, played by a CPU: vLLM's real classes over stand-ins for CUDA and DeepEP.

Everything here but `launcher` runs in other processes, since it rewires torch and vLLM.
"""
