"""docs/from-verl-and-trl.md names only keys, values and metrics that exist."""

import re
from pathlib import Path

import pytest

from offbeat.orchestrator.recipe import load_recipe, to_tree

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "from-verl-and-trl.md").read_text(encoding="utf-8")
MINIMAL = {"model": "a/b", "data": "train.jsonl", "reward": "math"}


def quoted_in_column(*headers):
    """What stands in backticks under these headers, in all tables."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", PAGE, re.MULTILINE):
        head, _, *rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]
        for index in (head.index(header) for header in headers if header in head):
            found += [text for row in rows for text in re.findall(r"`([^`]+)`", row[index])]
    return found


def test_every_key_in_the_tables_exists_and_takes_the_value_shown():
    sections = to_tree(load_recipe(MINIMAL))
    remarks = [text for text in quoted_in_column("Difference", "Nearest") if text.partition(".")[0] in sections]
    settings = {*quoted_in_column("Offbeat"), *(text for text in remarks if "." in text)}
    assert len(settings) > 70
    for setting in sorted(settings):
        key, _, value = setting.partition(": ")
        node = to_tree(load_recipe(MINIMAL, [f"{key}={value}"])) if value else sections
        for name in key.split("."):
            assert name in node, f"the page names {key}, which is not a key"
            node = node[name]


def test_every_metric_in_the_table_is_one_that_the_manual_defines():
    defined = (DOCS / "monitoring.md").read_text(encoding="utf-8") + (DOCS / "algorithms.md").read_text(
        encoding="utf-8"
    )
    metrics = [name.replace("SET/reward", "SET/KEY") for name in quoted_in_column("Offbeat metric")]
    assert len(metrics) > 15
    assert [name for name in metrics if f"`{name}`" not in defined] == []


@pytest.mark.parametrize(
    ("name", "completions", "updates"), [("from_verl", 256 * 5, 256 // 64), ("from_trl", 8 * 4, 1)]
)
def test_a_worked_port_loads_and_keeps_the_batch_of_its_original(tmp_path, name, completions, updates):
    (text,) = re.findall(rf"```yaml\n(# {name}\.yaml\n.*?)```", PAGE, re.DOTALL)
    (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8")
    algorithm = load_recipe(tmp_path / "recipe.yaml").algorithm
    assert algorithm.groups_per_step * algorithm.group_size == completions
    assert (algorithm.updates_per_step, algorithm.max_staleness) == (updates, 0)
