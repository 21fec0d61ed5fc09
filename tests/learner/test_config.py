import dataclasses
import math
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from offbeat.learner.config import LearnerConfig, LearnerError, LossConfig, Settings

SECTIONS = {"learner": LearnerConfig, "algorithm": LossConfig}
NUMBERS = [
    (section, field.name)
    for section, kind in SECTIONS.items()
    for field in dataclasses.fields(kind)
    if field.type.startswith(("float", "int"))
]


@pytest.mark.parametrize(("section", "key"), NUMBERS)
def test_every_number_out_of_range_is_refused_by_name(section, key):
    for value in (-1, math.nan, math.inf):
        with pytest.raises(LearnerError, match=rf"{section}\.{key} is"):
            SECTIONS[section](**{key: value}).validate()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LossConfig(objective="pppo"), "ppo, cispo, gspo or file.py:function"),
        (LossConfig(correction="is"), "algorithm.correction"),
        (LearnerConfig(optimizer_options={"beta": [0.9, 0.9]}), "Did you mean betas"),
        (LearnerConfig(optimizer_options={"betas": [0.9, 1.0]}), "optimizer_options.betas is"),
        (LearnerConfig(optimizer_options={"eps": "small"}), "optimizer_options.eps is"),
        (LearnerConfig(optimizer_options={"momentum": 0.9}), "not an option of adamw"),
        (LearnerConfig(optimizer_options={"lr": 0.1}), "Set learner.lr"),
    ],
)
def test_a_wrong_choice_gets_the_right_ones(config, message):
    with pytest.raises(LearnerError, match=message):
        config.validate()


def test_overrides_load_through_omegaconf():
    overrides = OmegaConf.from_dotlist(["lr=0", "optimizer=muon", "optimizer_options={eps: 1e-6, betas: [0, 0.9]}"])
    config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(LearnerConfig), overrides))
    config.validate()
    OmegaConf.to_object(OmegaConf.structured(LossConfig(objective="mine.py:f"))).validate()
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


def test_settings_and_checkpoint_folders_need_no_torch():
    code = "import sys, learner.config, learner.checkpoints; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
