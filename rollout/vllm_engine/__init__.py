"""vLLM, unpatched, as an engine. Its scheduler and its workers are child processes of ours."""
