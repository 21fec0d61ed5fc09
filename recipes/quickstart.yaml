# A small model learns to answer small sums briefly. It needs two CPU cores and no GPU.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: arithmetic.py:train}
reward: arithmetic.py:correct
algorithm: {name: grpo, group_size: 8, groups_per_step: 4, max_staleness: 2}
rollout: {max_new_tokens: 48, temperature: 1.0, concurrency: 32}
learner: {lr: 1.5e-5, schedule: cosine}
eval: {sets: {held_out: arithmetic.py:held_out}, every: 20}
run: {steps: 40, seed: 0, checkpoint_every: 10}
