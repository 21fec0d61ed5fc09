import math
import subprocess
import sys

import pytest

from offbeat.errors import OffbeatError
from offbeat.learner.config import LearnerConfig, LossConfig, Settings
from offbeat.orchestrator.recipe import load_recipe
from offbeat.validation import declared_keys

SECTIONS = {"learner": LearnerConfig, "algorithm": LossConfig}
NUMBERS = [
    (section, key)
    for section, kind in SECTIONS.items()
    for key, hint in declared_keys(kind).items()
    if hint in (float, int)
]
MINIMAL = {"model": "a/b", "data": "train.jsonl", "reward": "math"}


@pytest.mark.parametrize(("section", "key"), NUMBERS)
def test_every_number_out_of_range_is_refused_by_name(section, key):
    for value in (-1, math.nan, math.inf):
        with pytest.raises(OffbeatError, match=rf"{section}\.{key} is"):
            load_recipe(MINIMAL | {section: {key: value}})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.objective=pppo", "ppo, cispo, gspo or file.py:function"),
        ("algorithm.correction=is", "algorithm.correction"),
        ("learner.optimizer_options.beta=[0.9, 0.9]", "Did you mean learner.optimizer_options.betas"),
        ("learner.optimizer_options.betas=[0.9, 1.0]", "optimizer_options.betas is"),
        ("learner.optimizer_options.eps=small", "optimizer_options.eps is"),
        ("learner.optimizer_options.momentum=0.9", "not an option of adamw"),
        ("learner.optimizer_options.lr=0.1", "Set learner.lr"),
    ],
)
def test_a_wrong_choice_gets_the_right_ones(override, message):
    with pytest.raises(OffbeatError, match=message):
        load_recipe(MINIMAL, [override])


def test_overrides_load_through_omegaconf():
    options = "learner.optimizer_options={eps: 1e-6, betas: [0, 0.9]}"
    config = load_recipe(MINIMAL, ["learner.lr=0", "learner.optimizer=muon", options]).learner
    for objective in ("/mine.py:f", "mine.losses:f"):
        assert load_recipe(MINIMAL, [f"algorithm.objective={objective}"]).algorithm.objective == objective
    assert (config.lr, config.optimizer_options) == (0, {"eps": 1e-6, "betas": [0, 0.9]})


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.1 + 0.9 * 2 / 3, 0.1 + 0.9 / 3, 0.1, 0.1]),
        ("cosine", [0.5, 1, 1, 0.1 + 0.9 * 0.75, 0.1 + 0.9 * 0.25, 0.1, 0.1]),
    ],
)
def test_schedules(schedule, rates):
    settings = Settings(LearnerConfig(1.0, schedule, warmup_steps=2, final_lr_fraction=0.1), LossConfig(), 5, 8)
    assert [settings.learning_rate(step) for step in range(7)] == pytest.approx(rates)


def test_settings_and_checkpoint_folders_need_neither_torch_nor_pydantic():
    code = "import sys, offbeat.learner.config, offbeat.learner.checkpoints\n"
    code += "sys.exit('torch' in sys.modules or 'pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
