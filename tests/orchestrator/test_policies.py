"""Several policies, foreign samplers and a teacher: what is refused, and whole runs of tiny models on real Ray."""

import os
import signal

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import offbeat
from offbeat.orchestrator.commands import check
from offbeat.orchestrator.policies import policy_recipes
from offbeat.orchestrator.recipe import load_recipe
from tests.runs import episodes, read_lines, write_recipe
from tests.tiny import plain_logprobs, tiny_model, tiny_tokenizer

TABLE = '''
from offbeat import Step

def digits(text):
    return sum(character.isdigit() for character in text) / max(len(text), 1)

class Table:
    """white, black, a frozen referee, and on every third prompt the critic."""

    def reset(self, answer):
        self.next = ["black", "referee"] + ["critic"] * (int(answer) % 3 == 0)

    def step(self, text):
        if not self.next:
            return Step(reward=digits(text), done=True)
        return Step("your turn", digits(text), role=self.next.pop(0))
'''


def extend(path, **sections):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | sections, sort_keys=False))
    return path


@pytest.fixture(scope="module")
def other_tokens(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("merged"), "gpt2", tokenizer=tiny_tokenizer(merges=[("1", "2")]))


@pytest.fixture
def table(tmp_path, model_folder, other_tokens):
    recipe = write_recipe(tmp_path, model_folder(), rollout={"max_new_tokens": 6}, algorithm={"groups_per_step": 2})
    (tmp_path / "table.py").write_text(TABLE)
    critic = {"model": str(other_tokens), "steps": 3, "algorithm": {"max_staleness": 1}, "learner": {"lr": 2e-3}}
    policies = {"player": {"roles": ["white", "black"]}, "critic": critic, "referee": {"frozen": True}}
    evaluation = {"sets": {"test": "train.jsonl"}, "limit": 4, "every": 4}
    return extend(recipe, reward=None, env={"name": "table.py:Table"}, policies=policies, eval=evaluation)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policies.critik.steps=1", "no such policy. The policies are player, critic, referee"),
        ("policies.critic.lerner.lr=1", "unknown key policies.critic.lerner. Did you mean policies.critic.learner"),
        ("policies.critic.learner.lrr=1", "Did you mean policies.critic.learner.lr"),
        ("policies.critic.learner.lr=-1", "policies.critic.learner.lr is -1"),
        ("policies.critic.learner.lr=fast", "policies.critic.learner.lr is 'fast'"),
        ("policies.critic.algorithm.group_size=2", "is the same for all policies"),
        ("policies.critic.rollout.temperature=2", "is the same for all policies"),
        ("policies.critic.roles=[white]", "the role white is given twice"),
        ("policies.critic.model=./nowhere", "nowhere"),
        ("policies.a/b.roles=[x]", "a name is a letter"),
        ("policies.critic=3", "policies.critic is 3"),
        ("policies=[a]", r"policies is \['a'\]. Give a mapping"),
        ("env.name=null", "nothing says which of"),
    ],
)
def test_a_wrong_policy_is_refused_by_name(table, override, message):
    with pytest.raises(offbeat.OffbeatError, match=message):
        check(table, [override])


def test_a_policy_with_its_own_model_keeps_the_recipes_lora_and_template_settings(table):
    recipe = load_recipe(table, ["model.lora.rank=4", "model.template_kwargs.x=1", "model.revision=old"])
    critic = policy_recipes(recipe)[1].recipe
    assert (critic.model.lora.rank, critic.model.template_kwargs, critic.model.revision) == (4, {"x": 1}, None)


@pytest.mark.parametrize("key", ["teacher.name", "foreign.model.name"])
def test_another_vocabulary_is_refused_at_the_start(tmp_path, model_folder, other_tokens, key):
    with pytest.raises(offbeat.OffbeatError, match=r"another vocabulary.*'12'"):
        check(write_recipe(tmp_path, model_folder()), [f"{key}={other_tokens}"])


def changed(before, after):
    was, now = (load_file(folder / "model.safetensors") for folder in (before, after))
    return any(not torch.equal(was[name].bfloat16(), now[name].bfloat16()) for name in was.keys() & now.keys())


@pytest.mark.slow
def test_policies_take_turns_survive_a_killed_learner_resume_and_pass_the_audit(
    ray_cluster, table, model_folder, other_tokens
):
    run = table.parent / "run"

    async def loop(handles):
        for step in handles.steps():
            async for group in handles.store.take(step):
                handles.learner.accumulate(group)
            if (handles.policy, step) == ("critic", 1):
                (pid,) = (e["pid"] for e in read_lines(run / "events.jsonl") if e.get("actor") == "learner-critic-0")
                os.kill(pid, signal.SIGKILL)
            handles.rollout.adopt(await handles.learner.step())
            await handles.record(step)

    result = offbeat.train(table, ["learner.take_turns=true"], loop=loop)
    assert (result.steps, list(result.model_dirs)) == (9, ["player", "critic"])
    assert changed(model_folder(), result.model_dirs["player"]) and changed(other_tokens, result.model_dirs["critic"])
    events = read_lines(run / "events.jsonl")
    assert [(e["policy"], e["same"]) for e in events if e["event"] == "replayed"] == [("critic", True)]
    assert result.evaluations["test"][9]["versions"] == {"player": 6, "critic": 3}

    work = [each for each in read_lines(run / "timeline.jsonl") if each["activity"] in ("train", "update", "publish")]
    ours, theirs = ([each for each in work if name in each["actor"]] for name in ("player", "critic"))
    overlaps = [min(a["end"], b["end"]) - max(a["start"], b["start"]) for a in ours for b in theirs]
    assert overlaps and max(overlaps) < 0.025  # stretches that lie closer than 20 ms are joined

    rows = episodes(run / "policies" / "critic")
    assert {(row["policy"], row["prompt_id"] % 3 == 0, row["reason"]) for row in rows} == {
        ("critic", True, None),
        ("critic", False, "unused"),
    }
    assert {"roles/white/reward", "roles/black/reward"} <= read_lines(run / "policies/player/metrics.jsonl")[0].keys()

    with pytest.raises(offbeat.OffbeatError, match=r"policies\.critic\.frozen changed"):
        offbeat.train(table, ["policies.critic.frozen=true"])
    assert offbeat.train(table, ["policies.critic.steps=4"]).steps == 10
    audit = offbeat.audit(run, samples=0)
    assert [finding.holds for finding in audit.findings] == [True] * 16, audit

    assert offbeat.export(run, table.parent / "out") == 10
    assert not changed(result.model_dirs["critic"], table.parent / "out" / "critic")
    assert offbeat.export(run / "policies" / "player", table.parent / "second", version=2) == 2
    (run / "policies/critic/experience/step-000001.parquet").unlink()
    assert offbeat.audit(run, samples=1)["files"].text.startswith("critic: ") and not offbeat.audit(run, samples=1).ok


def test_foreign_episodes_are_marked_keep_their_samplers_logprobs_and_are_corrected(
    ray_cluster, tmp_path, model_folder
):
    recipe, foreign = write_recipe(tmp_path, model_folder()), model_folder("gpt2")
    offbeat.train(recipe, [f"foreign.model={foreign}", "weight_sync.dtype=float32"])
    rows, plain = episodes(tmp_path / "run"), AutoModelForCausalLM.from_pretrained(foreign).requires_grad_(False)
    marked = [row for row in rows if row["policy"] == "foreign"]
    assert 0.2 < len(marked) / len(rows) < 0.8
    for row in marked[::5]:
        mask = torch.tensor(row["loss_mask"])
        assert torch.allclose(
            plain_logprobs(plain, row["tokens"])[mask], torch.tensor(row["logprobs"])[mask], atol=1e-4
        )
    assert any(line["masked_ratio"] for line in read_lines(tmp_path / "run" / "metrics.jsonl"))
    audit = offbeat.audit(tmp_path / "run")
    assert audit.ok and "of the foreign sampler were left out" in audit["logprobs"].text


def test_a_teacher_alone_trains_the_student(ray_cluster, tmp_path, model_folder):
    teacher = model_folder("qwen3", seed=1)
    recipe = extend(write_recipe(tmp_path, model_folder()), reward=None, teacher=str(teacher))
    result = offbeat.train(recipe, ["run.steps=1", "weight_sync.dtype=float32"])
    plain, gaps = AutoModelForCausalLM.from_pretrained(teacher).requires_grad_(False), []
    for row in episodes(result.run_dir):
        gaps += (torch.tensor(row["logprobs"]) - plain_logprobs(plain, row["tokens"]))[row["loss_mask"]].tolist()
    (line,) = read_lines(result.run_dir / "metrics.jsonl")
    assert line["teacher/kl"] == pytest.approx(sum(gaps) / len(gaps), abs=1e-4)
    assert line["reward"] == 0 and changed(model_folder(), result.model_dir)
    with pytest.raises(offbeat.OffbeatError, match="teacher changed"):
        check(recipe, [f"teacher={model_folder('gpt2')}", "weight_sync.dtype=float32"])
