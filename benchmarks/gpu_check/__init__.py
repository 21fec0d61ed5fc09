"""Does Offbeat work on this GPU, and how fast? One table, with no network, Ray or vLLM. See docs/gpu-check.md."""
