"""The two promises: a release's names, flags and recipe keys keep working, and its run folders open whole.

What is expected was recorded with the release itself, by tests/fixtures/make_release.py.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import offbeat
from offbeat.cli import app
from tests.faults.jobs import Job, assert_sound
from tests.faults.tokens import read_kept
from tests.fixtures import interface
from tests.fixtures.make_release import weights_digest
from tests.runs import episodes, read_lines

RELEASE = Path(__file__).with_name("fixtures") / "release-0.1.0"
WAS = json.loads((RELEASE / "interface.json").read_text())
EXPORTS = json.loads((RELEASE / "exports.json").read_text())


def assert_accepts_the_same_calls(was, now):
    """Each old parameter keeps its name, kind and default, and a positional one its place. A new one has a default."""
    for name, old in was.items():
        positional = [each for each in old if "positional" in each]
        assert now[name][: len(positional)] == positional, name
        assert set(old) <= set(now[name]), name
        assert all(" = " in each or " var_" in each for each in set(now[name]) - set(old)), name


def assert_has_its_attributes(name, value):
    assert set(WAS["attributes"][name]) <= set(interface.attributes(value))


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def release(tmp_path):
    """A copy, far from where the runs were made."""
    shutil.unpack_archive(RELEASE / "runs.tar.xz", tmp_path / "moved", filter="data")
    return tmp_path / "moved"


def test_every_public_name_takes_the_arguments_that_it_took():
    assert set(WAS["names"]) <= set(offbeat.__all__) and all(callable(getattr(offbeat, name)) for name in WAS["names"])
    assert_accepts_the_same_calls(WAS["functions"], interface.functions())
    assert_has_its_attributes("step", offbeat.Step())


def test_every_built_in_reward_takes_the_options_that_it_took():
    assert_accepts_the_same_calls(WAS["rewards"], interface.rewards())


@pytest.mark.parametrize("name", WAS["commands"])
def test_every_command_takes_the_arguments_and_flags_that_it_took(name):
    was, now = WAS["commands"][name], interface.commands()[name]
    assert now["arguments"][: len(was["arguments"])] == was["arguments"]
    assert was["flags"].items() <= now["flags"].items()
    assert str(now).count("required") == str(was).count("required")


def test_every_recipe_key_has_the_default_that_it_had(monkeypatch):
    monkeypatch.chdir("/")
    now = interface.defaults()
    assert {key: now[key] for key in WAS["defaults"]} == WAS["defaults"]


@pytest.mark.parametrize("prefix", interface.RECIPES)
def test_every_recipe_key_can_be_given_in_a_file_and_on_the_command_line(prefix):
    own = [key for key in WAS["defaults"] if max(filter(key.startswith, interface.RECIPES), key=len) == prefix]
    values = {key: WAS["defaults"][key] for key in own}
    tree = dict(interface.SMALLEST if prefix else {})
    for key, value in values.items():
        *sections, last = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = value
    overrides = [f"{key}={json.dumps(value)}" for key, value in values.items()]
    for loaded in interface.loaded(tree), interface.loaded(interface.SMALLEST, overrides):
        assert {key: loaded[key] for key in values} == values


@pytest.mark.parametrize("key", WAS["choices"])
def test_every_choice_of_a_key_still_loads(key):
    for value in WAS["choices"][key]:
        assert interface.loaded(interface.SMALLEST, [f"{key}={value}"])[key] == value


@pytest.mark.parametrize("name", WAS["presets"])
def test_every_preset_sets_what_it_set(name, monkeypatch):
    monkeypatch.chdir("/")
    loaded = interface.loaded(interface.SMALLEST, [f"algorithm.name={name}"])
    expected = {key: value for key, value in WAS["defaults"].items() if key.startswith("algorithm.")} | WAS["presets"][
        name
    ]
    assert {key: loaded[key] for key in expected} == expected


@pytest.mark.parametrize("name", WAS["recipes"])
def test_every_built_in_recipe_still_loads(name):
    assert interface.loaded(name)["run.dir"].endswith(f"runs/{name}")


def test_the_keys_inside_sources_rewards_sets_and_policies_are_all_accepted(release):
    """These mappings have no defaults in a loaded recipe, so the record does not list their keys."""
    (release / "nested.yaml").write_text("""
        model: ./model
        env: {name: game.py:Game}
        data:
          train:
            - &source {path: train.jsonl, name: own, weight: 2, prompt_key: answer, answer_key: prompt,
                       system_prompt: be brief, prompt_template: "say {prompt}!", options: {format: jsonl},
                       reward: {name: regex, weight: 0.5, label: digits, options: {pattern: '[0-9]'}}}
        eval:
          sets:
            test: {<<: *source, samples: 2, limit: 3, temperature: 0.5, max_new_tokens: 4, top_p: 0.9, top_k: 5,
                   repetition_penalty: 1.1}
        policies:
          one: {roles: [first], steps: 3, model: ./model, teacher: ./model, algorithm: {name: rloo}, learner: {lr: 0.1},
                weight_sync: {dtype: float32}, rollout: {stop: [x]}}
          two: {roles: [second], frozen: true}
    """)
    row = json.loads(command("check", release / "nested.yaml", f"run.dir={release}/new", "--rows", 1))
    assert row["prompt"] == [{"role": "system", "content": "be brief"}, {"role": "user", "content": "say 0!"}]
    assert row["answer"] == "say 0"


@pytest.mark.parametrize("name", EXPORTS)
def test_an_old_run_audits_exports_and_reports_as_it_was_left(release, tmp_path, name):
    run, model, was = release / name, ("--model", release / "model"), EXPORTS[name]
    verdicts = [line.split()[:2] for line in command("audit", run, "--samples", 0, *model).splitlines()]
    assert all(["ok", promise] in verdicts for promise in WAS["promises"]), verdicts
    command("export", run, tmp_path / "out", "--version", was["version"], *model)
    assert weights_digest(tmp_path / "out") == was["sha256"]
    command("report", run, "--out", tmp_path / "page.html", *model)
    prompt = "your turn" if name.endswith("second") else "say "
    assert prompt in (tmp_path / "page.html").read_text()


def assert_opens_whole(run, versions):
    """After the resume, with no flags: the run's recipe now names the model's new place."""
    audit = offbeat.audit(run, samples=0)
    assert {finding.holds for finding in audit.findings} == {True}, str(audit)
    assert_has_its_attributes("audit", audit)
    assert_has_its_attributes("finding", audit["ledger"])
    assert offbeat.export(run, run.with_name("out"), merge="lora" in run.name) == versions
    command("report", run)
    assert "say " in (run / "report.html").read_text()


def stored(run):
    return {path: path.read_bytes() for kind in ("experience", "weights") for path in run.glob(f"**/{kind}/**/*.pa*")}


@pytest.mark.slow
def test_a_run_killed_in_mid_step_resumes_with_all_its_work_and_replays_its_stored_objective(release):
    run = release / "mid-step"
    kept, before = read_kept(run), stored(run)
    assert kept.half_generated and kept.finished_groups
    (release / "objective.py").unlink()  # only the commits have it now
    with Job(release / "mid-step.yaml", run) as job:
        job.start(f"run.dir={run}", "algorithm.objective=ppo").finish()
    (replay,) = job.events("replay")
    assert replay["checkpoint"] == 4 and replay["steps"] >= 1 and (job.tap / "objective-ran").exists()
    assert not job.events("damaged")
    assert [event["key"] for event in job.events("changed")] == ["algorithm.objective"]
    assert job.draws().again(kept, since=0) == 0
    assert before.items() < stored(run).items()
    assert_sound(run, 8, groups_per_step=2)
    assert_opens_whole(run, 8)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_finished_lora_run_trains_on_through_the_same_handles_and_routes(release):
    run, seen = release / "lora", {}
    before = stored(run)

    async def loop(run):
        assert_accepts_the_same_calls(WAS["handles"], interface.handles(run))
        for step in run.steps():
            async for group in run.store.take(step=step):
                run.learner.accumulate(group=group)
                seen.update(run=run, group=group)
            run.rollout.adopt(version=await run.learner.step())
            assert (await run.record(step=step, extra={"mine": 1.0}))["mine"] == 1.0

    routes = f"env.options.routes={json.dumps(WAS['routes'])}"  # the agent calls each, and fails if one is refused
    result = offbeat.train(release / "lora.yaml", [f"run.dir={run}", "run.steps=4", routes], loop=loop)
    assert isinstance(result, offbeat.Result) and isinstance(seen["run"], offbeat.Run)
    for name, value in {**seen, "result": result}.items():
        assert_has_its_attributes(name, value)
    assert (result.steps, list(result.evaluations["test"])) == (4, [0, 2, 4])
    assert all(row["reward"] is not None for row in episodes(run))
    assert before.items() < stored(run).items()
    assert weights_digest(run / "model-000002") == EXPORTS["lora"]["sha256"]
    assert not [event for event in read_lines(run / "events.jsonl") if event["event"] in ("damaged", "replay")]
    assert_opens_whole(run, 4)
    AutoModelForCausalLM.from_pretrained(release / "out")


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_killed_run_of_two_policies_resumes_from_both_checkpoints(release):
    run = release / "policies"
    before = stored(run)
    result = offbeat.train(release / "policies.yaml", [f"run.dir={run}"])
    assert (result.steps, list(result.model_dirs)) == (12, ["first", "second"])
    events = read_lines(run / "events.jsonl")
    assert not [event for event in events if event["event"] in ("damaged", "changed")]
    assert all(event["checkpoint"] == 2 for event in events if event["event"] == "replay")
    assert before.items() < stored(run).items()
    for name in result.model_dirs:
        assert [line["step"] for line in read_lines(run / "policies" / name / "metrics.jsonl")] == list(range(6))
    assert_opens_whole(run, 12)
