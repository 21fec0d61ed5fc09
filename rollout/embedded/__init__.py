"""An engine inside the worker's own process, for any causal model of transformers, on CPU or one GPU."""
