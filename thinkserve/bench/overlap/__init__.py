"""Step time against the number of microbatches: `overlap`."""
