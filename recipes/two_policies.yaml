# Two models with different tokenizers learn to pass a word along, on two CPU cores. Both continue plain text.
policies:
  reader:
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
      template_kwargs: &plain {chat_template: "{% for message in messages %}{{ message.content }}{% endfor %}"}
  writer:
    model: {name: distilbert/distilgpt2, template_kwargs: *plain}
data: {train: relay.py:train}
env: {name: relay.py:Relay, max_turns: 2}
algorithm: {name: grpo, group_size: 16, groups_per_step: 8, max_staleness: 1}
rollout: {max_new_tokens: 1, temperature: 0.8}
learner: {lr: 2e-5}
eval: {sets: {held_out: relay.py:held_out}, samples: 8, every: 0}
run: {steps: 12}
