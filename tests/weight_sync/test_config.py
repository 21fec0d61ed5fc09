import math
from dataclasses import asdict

import pytest

from offbeat.errors import OffbeatError
from offbeat.models.config import LoraConfig, ModelConfig
from offbeat.orchestrator.recipe import load_recipe
from offbeat.validation import validate
from offbeat.weight_sync.config import WeightSyncConfig


def test_defaults_are_valid():
    assert validate(ModelConfig, asdict(ModelConfig("x"))) == ModelConfig("x")
    assert validate(WeightSyncConfig, asdict(WeightSyncConfig())) == WeightSyncConfig()


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (ModelConfig(" "), "model.name"),
        (ModelConfig("x", revision=""), "model.revision"),
        (ModelConfig("x", lora=LoraConfig(-1)), "model.lora.rank"),
        (ModelConfig("x", lora=LoraConfig(0, target_modules=["q_proj"])), "model.lora.rank"),
        (ModelConfig("x", lora=LoraConfig(4, target_modules=[""])), "model.lora.target_modules"),
        *[(ModelConfig("x", lora=LoraConfig(4, alpha)), "model.lora.alpha") for alpha in (0, math.nan, math.inf)],
        (WeightSyncConfig("int8"), "weight_sync.dtype"),
        *[(WeightSyncConfig(bucket_mb=size), "weight_sync.bucket_mb") for size in (0, math.nan, 2000)],
        *[(WeightSyncConfig(keep_gb=size), "weight_sync.keep_gb") for size in (-1, math.nan)],
    ],
)
def test_a_value_out_of_range_is_named_by_its_key(config, key):
    recipe = {"model": "a/b", "data": "train.jsonl", key.partition(".")[0]: asdict(config)}
    with pytest.raises(OffbeatError, match=f"^the recipe: {key} is"):
        load_recipe(recipe)
