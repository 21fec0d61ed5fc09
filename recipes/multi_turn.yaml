# Two turns with a reward each, on two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: running_total.py:train}
env: {name: running_total.py:RunningTotal, max_turns: 2}
algorithm: {name: grpo, group_size: 8, groups_per_step: 4, max_staleness: 1}
rollout: {max_new_tokens: 24}
learner: {lr: 1.5e-5}
eval: {sets: {held_out: running_total.py:held_out}, every: 0}
run: {steps: 24}
