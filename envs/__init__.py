"""Tasks: data sets, rewards, environments and tools. Nothing here imports torch."""
