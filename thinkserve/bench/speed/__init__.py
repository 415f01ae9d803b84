"""The serving layer's cost: `overhead`, `startup`, `cpu` and `replicas`."""
