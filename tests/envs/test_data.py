import json
import pickle
import tracemalloc

import pytest

from offbeat.envs.config import DataConfig
from offbeat.envs.data import absolute, load_source, load_sources
from offbeat.envs.data.readers import hub_parts
from offbeat.envs.protocol import Row, TaskError
from offbeat.errors import OffbeatError
from offbeat.orchestrator.recipe import load_recipe


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def user(text):
    return {"role": "user", "content": text}


SYSTEM, REPLY = {"role": "system", "content": "s"}, {"role": "assistant", "content": "4"}


@pytest.mark.parametrize(
    ("columns", "settings", "prompt", "answer"),
    [
        ({"prompt": "p"}, {}, "p", None),
        ({"Problem": "p", "Solution": "long", "ANSWER": 0}, {}, "p", 0),
        ({"question": "p", "answer": "2 + 2\n#### 1,004\n"}, {}, "p", "1,004"),
        ({"question": "p", "answer": "#### Step 1\nAdd."}, {}, "p", "#### Step 1\nAdd."),
        ({"instruction": "Sum.", "input": "2 2", "output": "4"}, {}, "Sum.\n\n2 2", "4"),
        ({"messages": [user("p"), REPLY]}, {}, [user("p")], "4"),
        ({"prompt": json.dumps([user("p")]), "reward_model": '{"ground_truth": "4"}'}, {}, [user("p")], "4"),
        ({"prompt": "x", "q": "p", "info": {"a": 4}}, {"prompt_key": "Q", "answer_key": "info.a"}, "p", 4),
        ({"prompt": "p"}, {"system_prompt": "s"}, [SYSTEM, user("p")], None),
        ({"prompt": [SYSTEM, user("p")]}, {"system_prompt": "other"}, [SYSTEM, user("p")], None),
        ({"prompt": [SYSTEM, user("p")]}, {"prompt_template": "Q: {prompt}"}, [SYSTEM, user("Q: p")], None),
        ({"nums": [1, 2], "target": 3}, {"prompt_template": "Make {target} of {nums}"}, "Make 3 of [1, 2]", 3),
        (
            {"question": "{answer}", "answer": "4"},
            {"prompt_template": r'{question} \boxed{answer} \boxed{} \boxed{{}} {{x}} {"a": 1}'},
            r'{answer} \boxed{answer} \boxed{} \boxed{} {x} {"a": 1}',
            "4",
        ),
    ],
)
def test_prompt_and_answer_are_found_and_the_columns_kept(tmp_path, columns, settings, prompt, answer):
    (dataset,) = load_sources(DataConfig(write(tmp_path / "a.jsonl", columns), **settings))
    assert list(dataset) == [Row(prompt, answer, columns)]
    assert dataset.columns == list(columns)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"prompt_key": "text"}, "line 1: no column `text` (found: question)"),
        ({"answer_key": "gold"}, "line 1: no column `gold` (found: question)"),
        ({"prompt_template": "{questoin}"}, "no value for {questoin}"),
        ({"prompt_template": "Solve it."}, "every row the same prompt"),
        ({"wieght": 2}, "unknown key data.train[0].wieght. Did you mean data.train[0].weight?"),
        ({"weight": 0}, "weight is 0. Give a finite number above 0"),
        ({"weight": float("nan")}, "weight is nan. Give a finite number above 0"),
        ({"name": 3}, "name is 3. Give text"),
        ({"options": {"size": 3}}, "options.size is unknown"),
        ({"options": {"encoding": "martian"}}, "no text encoding named 'martian'"),
        ({"path": None}, "names no data"),
        ({"path": "absent.jsonl"}, "absent.jsonl: no such file"),
        ({"path": "absent/*.jsonl"}, "no file matches"),
        ({"path": "."}, "is a folder"),
        ({"path": "hub:a:b:c:d"}, "Write hub:name[:config][:split]"),
    ],
)
def test_a_bad_source_is_refused(tmp_path, source, message):
    with pytest.raises(TaskError) as caught:
        load_sources(DataConfig([{"path": write(tmp_path / "a.jsonl", {"question": "p"}), **source}]))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value"), [("train", []), ("epochs", 0), ("max_prompt_tokens", 0), ("on_long_prompt", "cut")]
)
def test_a_setting_out_of_range_is_named(key, value):
    with pytest.raises(OffbeatError, match=rf"^the recipe: data\.{key} is "):
        load_recipe({"model": "a/b", "data": {"train": "a.jsonl", key: value}})


def test_each_source_of_a_mixture_has_its_own_name_weight_reward_and_settings(tmp_path):
    first, second = (write(tmp_path / folder / "train.jsonl", {"prompt": folder}) for folder in "ab")
    train = [first, {"path": second, "weight": 3, "reward": "exact", "system_prompt": ""}]
    assert [
        (dataset.name, dataset.weight, dataset.reward, dataset[0].prompt)
        for dataset in load_sources(DataConfig(train, system_prompt="s"))
    ] == [("train", 1, None, [SYSTEM, user("a")]), ("train-2", 3, "exact", "b")]
    with pytest.raises(TaskError, match="two sources are named x"):
        load_sources(DataConfig([{"path": path, "name": "x"} for path in (first, second)]))


def test_a_glob_reads_files_in_name_order_and_knows_each_rows_place(tmp_path):
    folder = tmp_path / "odd [name]"
    write(folder / "part-2.jsonl", {"prompt": "c"})
    (folder / "part-1.jsonl").write_text('{"prompt": "a"}\n\n{"prompt": "b"}\n')
    (dataset,) = pickle.loads(pickle.dumps(load_sources(DataConfig(absolute("part-*.jsonl", folder)))))
    assert (dataset.name, [row.prompt for row in dataset]) == ("part", ["a", "b", "c"])
    places = [dataset.place(index).removeprefix(f"{folder}/") for index in range(3)]
    assert places == ["part-1.jsonl, line 1", "part-1.jsonl, line 3", "part-2.jsonl, line 1"]


def test_the_digest_follows_content_and_shaping_but_not_the_path_or_format(tmp_path):
    def digest(path, **settings):
        return load_sources(DataConfig(str(path), **settings))[0].digest

    path = write(tmp_path / "a.jsonl", {"prompt": "p", "answer": "4"})
    (tmp_path / "b.csv").write_bytes(b"Prompt;Answer\r\np;4\r\n")
    assert digest(path) == digest(tmp_path / "b.csv", epochs=2)
    changed = write(tmp_path / "c.jsonl", {"prompt": "p", "answer": 4})
    shaped = [digest(path, system_prompt="s"), digest(path, prompt_template="{prompt}?")]
    assert len({digest(path), digest(changed), digest(path, answer_key="prompt"), *shaped}) == 5


def test_relative_paths_are_made_absolute_and_nothing_else_changes(tmp_path):
    same = ["hub:openai/gsm8k:main", "reasoning-gym:leg_counting", "/data/a.csv", 7]
    specs = ["../a.csv", "hub:./local:train[:5]", {"path": "task.py:rows", "reward": "task.py:score", "name": "n"}]
    assert absolute([*specs, *same], tmp_path) == [
        f"{tmp_path.parent}/a.csv",
        f"hub:{tmp_path}/local:train[:5]",
        {"path": f"{tmp_path}/task.py:rows", "reward": f"{tmp_path}/task.py:score", "name": "n"},
        *same,
    ]


def test_a_function_gives_rows_and_its_failure_is_placed(tmp_path):
    (tmp_path / "task.py").write_text(
        "import numpy as np\n"
        "def sums(count):\n"
        "    yield 'bare'\n"
        "    yield {'prompt': 'p', 'answer': np.int64(6 // count)}\n"
    )
    path = f"{tmp_path}/task.py:sums"
    (dataset,) = load_sources(DataConfig({"path": path, "options": {"count": 2}}))
    assert (dataset.name, [(row.prompt, row.answer) for row in dataset]) == ("sums", [("bare", None), ("p", 3)])
    with pytest.raises(TaskError, match=r"task\.py, line 4: ZeroDivisionError"):
        load_sources(DataConfig({"path": path, "options": {"count": 0}}))


def test_gsm8k_loads_as_published(public_data):
    path = public_data / "gsm8k" / "train.jsonl"
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    (dataset,) = load_sources(DataConfig(str(path)))
    assert list(dataset) == [Row(row["question"], row["answer"].split("####")[1].strip(), row) for row in rows]


def test_reasoning_gym_rows_are_the_packages_own_and_evaluation_rows_are_others():
    import reasoning_gym

    spec = {"path": "reasoning-gym:chain_sum", "options": {"size": 20, "min_digits": 4}}
    config = DataConfig(spec, prompt_key="for_another_source")
    (dataset,) = load_sources(config)
    origin = dataset[0].columns["reasoning_gym"]
    entries = reasoning_gym.create_dataset(origin["task"], **origin["options"])
    assert [(row.prompt, row.answer) for row in dataset] == [(each["question"], each["answer"]) for each in entries]
    assert (dataset.name, dataset.reward, len(dataset)) == ("chain_sum", "reasoning_gym", 20)
    assert dataset.columns == ["question", "answer", "metadata", "reasoning_gym"]
    assert not {row.prompt for row in dataset} & {row.prompt for row in load_source("test", spec, config)}
    with pytest.raises(TaskError, match="reasoning-gym:absent"):
        load_sources(DataConfig("reasoning-gym:absent"))


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        ("hub:a/b", ("a/b", None, None)),
        ("hub:a/b:main", ("a/b", "main", None)),
        ("hub:a/b:train[:10]", ("a/b", None, "train[:10]")),
        ("hub:a/b:main:hard", ("a/b", "main", "hard")),
        ("hub:a/b::hard", ("a/b", None, "hard")),
    ],
)
def test_a_hub_spec_names_config_and_split(spec, parts):
    assert hub_parts(spec) == parts


def test_datasets_loads_a_folder_by_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write(tmp_path / "sums" / "train.jsonl", {"question": "a", "answer": "007"}, {"question": "b", "answer": "1"})
    write(tmp_path / "sums" / "test.jsonl", {"question": "c", "answer": "2"})
    spec = absolute("hub:./sums", tmp_path)
    (dataset,) = load_sources(DataConfig(spec))
    assert (dataset.name, [(row.prompt, row.answer) for row in dataset]) == ("sums", [("a", "007"), ("b", "1")])
    assert [row.prompt for row in load_source("test", spec, DataConfig())] == ["c"]
    with pytest.raises(TaskError, match="Unknown split"):
        load_sources(DataConfig(f"{spec}:validation"))


def test_loading_takes_little_more_memory_than_the_file(tmp_path):
    path = tmp_path / "a.jsonl"
    write(path, *({"prompt": f"What is {index} plus one, in digits?", "answer": index + 1} for index in range(10_000)))
    tracemalloc.start()
    try:
        (dataset,) = load_sources(DataConfig(str(path)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert dataset[9999].answer == 10_000 and peak < 2 * path.stat().st_size
