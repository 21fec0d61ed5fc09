"""Training: packing, objectives, sharding and optimizer state."""
