# The quickstart under a loop written in Python, which stops once the reward is good enough.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: arithmetic.py:train}
reward: arithmetic.py:correct
rollout: {max_new_tokens: 48}
learner: {lr: 1.5e-5}
eval: {sets: {held_out: arithmetic.py:held_out}, every: 0}
run: {steps: 60, loop: own_loop.py:train}
