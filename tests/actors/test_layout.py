import itertools
import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from offbeat.actors.config import ClusterError, Placement, Resources
from offbeat.actors.layout import Demand, Roles, describe, why_no_fit
from offbeat.orchestrator.recipe import load_recipe

RAYJOB = Path(__file__).parents[2] / "deploy" / "rayjob.yaml"


def demands(gpus, cores=None, tensor_parallel=1, **wishes):
    roles = {name: Placement(**{"cpus": 1, **wishes.get(name, {})}) for name in ("rollout", "learner")}
    env, store = Placement(**wishes.get("env", {})), Resources(**wishes.get("store", {}))
    return Roles(store, env, **roles, tensor_parallel=tensor_parallel).demands(gpus, cores)


def need(role, count=1, **amounts):
    return Demand(role, count, count, amounts)


@pytest.mark.parametrize(
    ("cluster", "wishes", "learner", "rollout"),
    [
        (0, {}, 0, 0),
        (1, {}, 0.5, 0.5),
        (1, {"rollout": {"workers": 2}}, 0.33, 0.33),
        (1, {"rollout": {"workers": {"min": 1, "max": 16}}}, 0.5, 0.5),
        (1, {"rollout": {"gpus": 0.3}}, 0.7, 0.3),
        (1, {"learner": {"gpus": 0.9}}, 0.9, 0.1),
        (1, {"rollout": {"gpus": 0}}, 1, 0),
        (1, {"env": {"gpus": 0.2}}, 0.4, 0.4),
        (2, {}, 1, 1),
        (8, {"tensor_parallel": 4, "learner": {"workers": 4}}, 1, 4),
    ],
)
def test_models_get_whole_gpus_and_share_a_clusters_only_one(cluster, wishes, learner, rollout):
    asked = demands(cluster, **wishes)
    assert (asked["learner"].gpus, asked["rollout"].gpus, asked["store"].gpus) == (learner, rollout, 0)
    assert why_no_fit(list(asked.values()), [{"CPU": 8, "GPU": cluster}]) is None


def test_evaluation_has_no_learner_and_takes_the_whole_gpu():
    asked = Roles(Resources(), Placement(), Placement(), None).demands(1, None)
    assert {name: each.gpus for name, each in asked.items()} == {"rollout": 1, "env": 0, "store": 0}


@pytest.mark.parametrize(
    "wishes", [{"learner": {"gpus": 1}}, {"learner": {"workers": 2}}, {"tensor_parallel": 2}], ids=str
)
def test_a_model_is_never_moved_to_the_cpu_for_want_of_a_gpu(wishes):
    assert "GPU" in why_no_fit(list(demands(1, **wishes).values()), [{"CPU": 8, "GPU": 1}])


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"learner": {"gpus": 2}}, "Raise learner.workers"),
        ({"learner": {"gpus": 0.5, "workers": 2}}, "two ranks on one GPU"),
        ({"rollout": {"gpus": 1}, "tensor_parallel": 2}, "rollout.gpus is below rollout.tensor_parallel"),
    ],
)
def test_gpus_that_a_role_cannot_use_are_refused(wishes, message):
    with pytest.raises(ClusterError, match=message):
        demands(8, **wishes)


def test_a_role_asks_for_its_custom_resources_and_for_nothing_that_is_zero():
    asked = demands(0, learner={"resources": {"steady": 1, "disk": 0}}, store={"resources": {"steady": 0.5}})
    assert [asked[role].amounts for role in ("learner", "store", "env")] == [
        {"CPU": 1, "steady": 1},
        {"steady": 0.5},
        {},
    ]


def test_threads_are_a_roles_cpus_or_its_share_of_a_local_machine():
    assert demands(0, learner={"cpus": 4})["learner"].threads == 4
    assert demands(0, cores=12, rollout={"workers": 2})["learner"].threads == 4
    assert demands(0, cores=12, learner={"threads": 2})["learner"].threads == 2
    assert demands(0, cores=1, learner={"cpus": 0.5})["learner"].threads == 1


def test_only_the_minimum_of_an_elastic_role_must_fit():
    asked = demands(2, rollout={"workers": {"min": 1, "max": 16}})
    assert (asked["rollout"].fewest, asked["rollout"].most) == (1, 16)
    assert why_no_fit(list(asked.values()), [{"CPU": 2, "GPU": 2}]) is None


@pytest.mark.parametrize(
    ("asked", "nodes", "why"),
    [
        ([need("learner", CPU=3)], [{"CPU": 2}] * 2, "learner: no node has 3 CPU"),
        ([need("rollout", GPU=2)], [{"GPU": 1}] * 4, "rollout: no node has 2 GPU"),
        ([need("store", CPU=1, steady=1)], [{"CPU": 1}, {"steady": 1}], "store: no node has 1 CPU, 1 steady"),
        ([need("rollout", 5, GPU=0.4)], [{"GPU": 2}], "rollout: the nodes have room for only 4 with 0.4 GPU"),
        ([need("learner", CPU=2), need("env", 3, CPU=1)], [{"CPU": 4}], "learner and env need 5 CPU together"),
        ([need("learner", GPU=0.6), need("rollout", 2, GPU=0.6)], [{"GPU": 2}], "need 3 GPU together"),
        (
            [need("learner", CPU=2, steady=1), need("store", CPU=1, steady=1), need("env", CPU=1)],
            [{"CPU": 2, "steady": 9}, {"CPU": 64}],
            "learner and store need 3 CPU together, and the nodes that can hold them have 2",
        ),
    ],
)
def test_a_misfit_names_the_roles_and_what_they_lack(asked, nodes, why):
    assert why in why_no_fit(asked, nodes)


def test_fractions_that_add_up_exactly_fit():
    assert (
        why_no_fit([need("rollout", 7, GPU=0.1, CPU=0.1), need("learner", GPU=0.3, CPU=0.3)], [{"GPU": 1, "CPU": 1}])
        is None
    )


AMOUNTS = st.fixed_dictionaries(
    {"CPU": st.integers(1, 2)}, optional={"GPU": st.sampled_from([0.25, 0.5, 0.75, 1, 2]), "steady": st.just(1)}
)


@given(st.lists(st.tuples(st.integers(1, 2), AMOUNTS), min_size=1, max_size=4), st.data())
def test_a_layout_for_which_a_placement_exists_is_never_refused(roles, data):
    """The nodes are built around a placement, with no room to spare."""
    nodes, devices = [{"CPU": 0, "steady": 0} for _ in range(3)], [[] for _ in range(3)]
    for amounts in itertools.chain.from_iterable([amounts] * count for count, amounts in roles):
        home, gpus = data.draw(st.integers(0, 2)), amounts.get("GPU", 0)
        nodes[home] = {name: total + amounts.get(name, 0) for name, total in nodes[home].items()}
        if gpus and devices[home] and devices[home][-1] + gpus <= 1:
            devices[home][-1] += gpus
        elif gpus:
            devices[home] += [min(gpus, 1)] * max(int(gpus), 1)
    nodes = [{**node, "GPU": len(own)} for node, own in zip(nodes, devices, strict=True)]
    assert why_no_fit([need(f"role{k}", count, **amounts) for k, (count, amounts) in enumerate(roles)], nodes) is None


def test_the_description_has_what_is_needed_and_each_kind_of_node():
    nodes = [{"CPU": 8, "GPU": 1, "memory": 1e9}] * 2 + [{"CPU": 2, "steady": 1}]
    assert describe([need("learner", 4, GPU=1, steady=1), need("env")], nodes) == (
        "Needed: 4 × learner (1 GPU, 1 steady). Nodes: 2 × (8 CPU, 1 GPU, 0 steady), 1 × (2 CPU, 0 GPU, 1 steady)."
    )


def layout_of(recipe, nodes):
    roles = Roles(recipe.store, recipe.env, recipe.rollout, recipe.learner, recipe.rollout.tensor_parallel)
    return list(roles.demands(sum(node.get("GPU", 0) for node in nodes), None).values())


@pytest.mark.parametrize(
    ("name", "node"), [("gsm8k_1gpu", {"CPU": 4, "GPU": 1}), ("gsm8k_8gpu", {"CPU": 48, "GPU": 8})]
)
def test_a_gsm8k_recipe_fills_the_gpus_of_its_node_and_needs_them_all(name, node):
    recipe = load_recipe(name)
    assert why_no_fit(layout_of(recipe, [node]), [node]) is None
    assert sum(each.gpus * each.most for each in layout_of(recipe, [node])) == pytest.approx(node["GPU"])
    smaller = [{**node, "GPU": node["GPU"] - 1}]
    assert "GPU" in why_no_fit(layout_of(recipe, smaller), smaller)
    assert recipe.eval.sets == {"test": f"{recipe.data.train}:test"}
    assert recipe.data.prompt_template.endswith("\\boxed{}.")
    assert recipe.data.max_prompt_tokens + recipe.rollout.max_new_tokens <= recipe.rollout.max_total_tokens


def test_the_rayjob_keeps_the_store_and_the_learner_on_steady_nodes_and_needs_no_volume():
    job = yaml.safe_load(RAYJOB.read_text())
    _, _, name, *overrides = shlex.split(job["spec"]["entrypoint"])
    recipe, cluster = load_recipe(name, overrides), job["spec"]["rayClusterSpec"]
    head, learner, rollout = groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]

    def node(group):
        limits, start = group["template"]["spec"]["containers"][0]["resources"]["limits"], group["rayStartParams"]
        custom = json.loads(shlex.split(start.get("resources", "{}"))[0])  # it passes through a shell
        return {"CPU": float(start.get("num-cpus", limits["cpu"])), "GPU": limits.get("nvidia.com/gpu", 0), **custom}

    nodes = [node(group) for group in groups for _ in range(group.get("minReplicas", 1))]
    asked = {each.role: each for each in layout_of(recipe, nodes)}
    assert why_no_fit(list(asked.values()), nodes) is None
    homes = {role: [group for group in groups if not why_no_fit([each], [node(group)])] for role, each in asked.items()}
    assert (homes["learner"], homes["rollout"]) == ([learner], [rollout])
    assert not asked["store"].amounts  # so it is on the controller's node, the head
    assert (asked["rollout"].fewest, asked["rollout"].most) == (rollout["minReplicas"], rollout["maxReplicas"])
    assert recipe.run.dir.startswith("s3://")
    assert not any("volumes" in group["template"]["spec"] for group in groups)
    assert head["template"]["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "offbeat-bucket"}}]
    for group in head, learner:
        assert list(group["template"]["spec"]["nodeSelector"].values()) == ["on-demand"]


@pytest.mark.parametrize(
    ("gpus", "cores", "rollout", "takes"),
    [
        (0, 8, {}, True),
        (1, 8, {}, False),
        (0, None, {}, False),
        (0, 8, {"threads": 2}, False),
        (0, 8, {"workers": 2}, False),
    ],
)
def test_only_a_lone_rollout_worker_on_a_local_cpu_takes_idle_cores(gpus, cores, rollout, takes):
    asked = demands(gpus, cores, rollout=rollout)
    assert [name for name, each in asked.items() if each.takes_idle_cores] == ["rollout"] * takes
