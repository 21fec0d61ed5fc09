# GSM8K on one GPU of 24 GB or more. This recipe has never run on a GPU: its sizes are arithmetic (docs/clusters.md).
#   pip install '.[vllm,datasets]' && offbeat train gsm8k_1gpu
# The learner holds 18 bytes a parameter, which is 11 GB here. With 80 GB, add model.name=Qwen/Qwen3-1.7B (31 GB).
model:
  name: Qwen/Qwen3-0.6B
  template_kwargs: {enable_thinking: false}  # its thinking would not fit in max_new_tokens
data:
  train: hub:openai/gsm8k:main
  prompt_template: "{prompt}\nSolve this step by step, and put the final number in \\boxed{}."
  max_prompt_tokens: 512
reward: math
algorithm: {name: grpo, group_size: 8, groups_per_step: 16, max_staleness: 2}
rollout:
  engine: vllm
  gpus: 0.4  # vLLM takes 0.85 of this share, whether it starts before or after the learner (docs/engines.md)
  concurrency: 128
  max_new_tokens: 512
  max_total_tokens: 1024
learner: {gpus: 0.6, lr: 2e-6, warmup_steps: 10, micro_batch_tokens: 4096}
eval:
  sets: {test: "hub:openai/gsm8k:main:test"}
  every: 50
  temperature: 0
run: {steps: 450, checkpoint_every: 50}  # just under one pass over the 7,473 prompts
