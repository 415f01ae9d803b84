"""Links between replicas: finding them, keeping them open, and calling over them."""
