"""What every engine must do. Each test's body runs beside its engine: for vLLM, inside a Ray actor.

An engine serves all the tests in turn, so they assume no version, and those that break it come last.
"""

import asyncio
import contextlib
import functools
import inspect
from pathlib import Path

import pytest
import torch

from offbeat.rollout.config import RolloutError
from offbeat.weight_sync.host_copy import Patch
from tests.rollout.engine_rig import EXPERTS, PROMPT, Bench, Reply, Setup, request, require_vllm, with_faults
from tests.tiny import EOS

TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
HYBRID = {"layer_types": ["conv", "full_attention"]}
SETUPS = {
    "embedded-tied": Setup("embedded", "llama", TIED),
    "embedded-untied-qwen3": Setup("embedded", "qwen3", UNTIED),
    "embedded-gpt2-kept-cache": Setup("embedded", "gpt2", rollout={"keep_cache": True}),
    "embedded-lora": Setup("embedded", "qwen3", TIED, rank=4),
    "embedded-convolution": Setup("embedded", "lfm2", HYBRID),
    "vllm-tied": Setup("vllm", "llama", TIED),
    "vllm-untied-two-ranks": Setup("vllm", "llama", UNTIED, {"tensor_parallel": 2}),
    "vllm-gpt2-kept-cache": Setup("vllm", "gpt2", rollout={"keep_cache": True}),
    "vllm-experts-two-ranks": Setup("vllm", "qwen3_moe", EXPERTS, {"tensor_parallel": 2}),
    "vllm-lora": Setup("vllm", "qwen3", TIED, rank=4),
}
EXACT = 1e-4
LONG = 450  # tokens: a request that is still running when the test next acts


PARAMETERS = [
    pytest.param(setup, id=name, marks=[pytest.mark.vllm] if setup.engine == "vllm" else [])
    for name, setup in SETUPS.items()
]


class Host:
    async def open(self, model, config):
        if config.engine == "vllm":
            from offbeat.rollout.vllm_engine import engine

            engine.engine_arguments = with_faults(engine.engine_arguments)
        self.bench = await Bench().open(model, config)

    async def run(self, name, *args):
        return await globals()[name].scenario(self.bench, *args)

    async def close(self):
        await self.bench.engine.close()


@pytest.fixture(scope="module")
def cluster():
    require_vllm()
    from offbeat.actors.cluster import local_ray

    with local_ray(cpus=8):
        yield


@pytest.fixture(scope="module", params=PARAMETERS)
def run(request, tmp_path_factory):
    """`run(name)` runs that test's body beside the engine."""
    setup = request.param
    configs = setup.configs(tmp_path_factory.mktemp("model"))
    if setup.engine == "embedded":
        with asyncio.Runner() as loop:
            host = Host()
            loop.run(host.open(*configs))
            yield lambda *args: loop.run(host.run(*args))
            loop.run(host.bench.engine.close())
        return

    request.getfixturevalue("cluster")
    import ray

    variables = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "TORCHDYNAMO_DISABLE": "1",  # even in eager mode vLLM would spend 20 seconds compiling parts of its sampler
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single rank then shares the scheduler's process, as on a GPU
    }
    actor = ray.remote(Host).options(runtime_env={"env_vars": variables}).remote()
    try:
        ray.get(actor.open.remote(*configs))
        yield lambda *args: ray.get(actor.run.remote(*args))
        ray.get(actor.close.remote())
    finally:
        ray.kill(actor)


def beside_engine(scenario):
    @functools.wraps(scenario)
    def test(run, **others):
        run(scenario.__name__, *others.values())

    _, *others = inspect.signature(scenario).parameters.values()
    test.__signature__ = inspect.Signature([inspect.Parameter("run", inspect.Parameter.POSITIONAL_OR_KEYWORD), *others])
    del test.__wrapped__
    test.scenario = scenario
    return test


@beside_engine
async def test_version_0_is_the_rounded_source_at_any_temperature(bench):
    replies = await bench.sample(*(request(PROMPT[:n], temperature=t) for n, t in [(1, 1), (7, 0.5), (5, 1.5)]))
    for reply in replies:
        assert reply.versions == [bench.engine.version] * 6
        assert bench.error(reply) < EXACT


@beside_engine
async def test_any_stop_id_ends_a_reply_and_wins_over_the_limit(bench):
    [free] = await bench.sample(request(count=12, seed=3))
    assert free.reasons[-1] == "length" and not any(free.reasons[:-1])
    last = free.tokens[4]
    count = free.tokens.index(last) + 1
    unused = min(set(range(60)) - set(free.tokens))
    for reply in await bench.sample(*(request(count=n, seed=3, stop=[unused, last]) for n in (count, 12))):
        assert (reply.tokens, reply.reasons[-1]) == (free.tokens[:count], "stop")
        assert bench.error(reply) < EXACT


@beside_engine
async def test_the_models_own_stop_ids_end_nothing(bench):
    replies = await bench.sample(*(request(count=70, seed=seed, temperature=2) for seed in range(4)))
    assert [len(reply.tokens) for reply in replies] == [70] * 4
    assert any(EOS in reply.tokens[:-1] for reply in replies)


@beside_engine
async def test_a_seed_gives_its_own_sample_in_any_company(bench):
    group = await bench.sample(*(request(count=8, seed=2**63 + seed, temperature=2) for seed in range(8)))
    assert len({tuple(reply.tokens) for reply in group}) == 8
    again, _ = await bench.sample(group[5].request, request([9, 8], seed=1, top_k=3))
    assert again.tokens == group[5].tokens


@beside_engine
async def test_evaluation_settings_shape_the_distribution(bench):
    logits = bench.next_logits(PROMPT)
    ranked = logits.argsort(descending=True)
    penalised = logits.clone()
    penalised[PROMPT] = torch.where(logits[PROMPT] > 0, logits[PROMPT] / 2, logits[PROMPT] * 2)
    nucleus = int((logits.softmax(0)[ranked].cumsum(0) < 0.3).sum()) + 1
    cases = [
        ({"temperature": 0}, logits.index_fill(0, ranked[1:], -torch.inf)),
        ({"top_k": 3}, logits.index_fill(0, ranked[3:], -torch.inf)),
        ({"top_p": 0.3}, logits.index_fill(0, ranked[nucleus:], -torch.inf)),
        ({"repetition_penalty": 2.0, "temperature": 0.7}, penalised / 0.7),
    ]
    requests = [request(count=1, seed=seed, **sampling) for seed in range(4) for sampling, _ in cases]
    for reply, (_, expected) in zip(await bench.sample(*requests), cases * 4, strict=True):
        assert reply.logprobs[0] == pytest.approx(expected.log_softmax(0)[reply.tokens[0]].item(), abs=EXACT)


@beside_engine
async def test_sequences_go_on_through_updates_under_each_version(bench):
    first = bench.engine.version
    deltas = [bench.train(), bench.train(share=0), bench.train(share=1), bench.train()]
    replies, tasks = bench.start(*(request(PROMPT + [30] * (seed // 2), LONG, seed=seed) for seed in range(3)))
    for parts in deltas:
        await bench.until_sampled(replies)
        await bench.adopt(parts)
    await bench.until_sampled(replies)
    await bench.cancel(tasks)
    for reply in replies:
        assert set(reply.versions) == set(range(first, first + 5))
        assert bench.error(reply) < EXACT


@beside_engine
async def test_running_and_waiting_requests_keep_their_budget_through_an_update(bench):
    parts, old = bench.train(), bench.engine.version
    shared = [10 + index % 40 for index in range(140)]  # more than a block of vLLM's cache
    budget = 360 if bench.config.engine == "vllm" else 200  # vLLM samples on while the update is prepared
    replies, tasks = bench.start(*(request(shared, budget if seed < 4 else 3, seed=seed) for seed in range(6)))
    await bench.until_sampled(replies[:4], count=1)
    await bench.adopt(parts)
    await asyncio.gather(*tasks)
    assert [set(reply.versions) for reply in replies] == [{old, old + 1}] * 4 + [{old + 1}] * 2
    for reply in replies:
        assert len(reply.tokens) == len(reply.logprobs) == reply.request.sampling.max_new_tokens
        assert reply.reasons[-1] == "length"
        assert bench.error(reply) < EXACT


@beside_engine
async def test_a_slow_reader_still_gets_each_tokens_own_version(bench):
    parts, reply = bench.train(), Reply(request(count=LONG))
    async with contextlib.aclosing(bench.engine.generate(reply.request)) as chunks:
        read = [await anext(chunks)]
        await bench.sample(request(count=2))
        await bench.adopt(parts)
        await bench.sample(request(count=2))
        while read[-1].version != bench.engine.version:
            read.append(await anext(chunks))
    for chunk in read:
        reply.tokens += chunk.tokens
        reply.logprobs += chunk.logprobs
        reply.versions += [chunk.version] * len(chunk.tokens)
    assert bench.error(reply) < EXACT


@beside_engine
async def test_a_new_request_never_uses_an_older_versions_cache(bench):
    shared = [10 + index % 37 for index in range(140)]
    running, tasks = bench.start(request(shared, 300))
    await bench.until_sampled(running)
    await bench.adopt(bench.train())
    [reply] = await bench.sample(request([*shared, *running[0].tokens[:2]], 3))
    await bench.cancel(tasks)
    assert set(reply.versions) == {bench.engine.version}
    assert bench.error(reply) < EXACT


@beside_engine
async def test_a_change_to_one_tensor_is_served(bench):
    """The embedding may be the head too, and k is fused with q and v in vLLM."""
    parts = ("embed_tokens", "wte", "lm_head", "k_proj", "c_attn")
    for only in [part for part in parts if any(part in name for name in bench.published.tensors)]:
        before = bench.next_logits(PROMPT)
        await bench.adopt(bench.train(share=0.3, only=only))
        assert (bench.next_logits(PROMPT) - before).abs().max() > 10 * EXACT
        [reply] = await bench.sample(request())
        assert bench.error(reply) < EXACT


@beside_engine
async def test_several_versions_arrive_as_one_update(bench):
    await bench.adopt(bench.train(share=0.2), bench.train(share=1, only="mlp"), bench.train(share=0.2))
    [reply] = await bench.sample(request())
    assert set(reply.versions) == {len(bench.models) - 1}
    assert bench.error(reply) < EXACT


@beside_engine
async def test_an_abort_frees_its_seat_for_the_most_urgent_request(bench):
    running, tasks = bench.start(*(request(count=LONG, seed=seed) for seed in range(4)))
    await bench.until_sampled(running)
    waiting, more = bench.start(*(request(count=LONG, priority=priority) for priority in (3, 1, 2)))
    await bench.until_sampled(running, count=len(running[0].tokens) + 5)
    assert not any(reply.tokens for reply in waiting)
    await bench.cancel(tasks[:1])
    await bench.until_sampled(waiting[1:2])
    assert [bool(reply.tokens) for reply in waiting] == [False, True, False]
    assert not any(reply.reasons[-1] for reply in running)
    await bench.cancel(tasks + more)


@beside_engine
async def test_a_bad_request_fails_alone(bench):
    bad = [request([]), request([5, 10**6]), request([-1]), request(count=0)]
    *refused, [reply] = await asyncio.gather(*map(bench.sample, [*bad, request()]), return_exceptions=True)
    assert [type(error) for error in refused] == [RolloutError] * 4
    assert bench.error(reply) < EXACT


@beside_engine
async def test_the_weights_equal_a_dense_loads(bench, tmp_path):
    if bench.config.engine == "embedded":
        held, wanted = bench.engine.module.state_dict(), bench.models[-1].state_dict()
        assert held.keys() == wanted.keys() and all(torch.equal(held[name], wanted[name]) for name in held)
        return
    llm, folders, checksums = bench.engine.llm, [], []
    if llm.vllm_config.lora_config:  # only the adapter travels: the base stays as it is
        before = await llm.compute_weight_checksums()
        await bench.adopt(bench.train())
        assert await llm.compute_weight_checksums() == before
        return
    for share in (0.01, 1, 0.1):
        await bench.adopt(bench.train(share))
        checksums.append(await llm.compute_weight_checksums())
        folders.append(tmp_path / str(share))
        bench.models[-1].save_pretrained(folders[-1])
    assert checksums[0] != checksums[1] != checksums[2]
    for folder, patched in zip(folders, checksums, strict=True):
        await llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        assert await llm.compute_weight_checksums() == patched


@beside_engine
async def test_after_an_update_that_goes_wrong_nothing_is_sampled(bench):
    parts, old = bench.train(), bench.engine.version
    running, tasks = bench.start(request(count=LONG))
    await bench.until_sampled(running)
    if bench.config.engine == "vllm":
        await bench.engine.llm.collective_rpc(
            "misplace_updates" if bench.config.tensor_parallel > 1 else "ignore_updates"
        )
        with pytest.raises(RolloutError, match=f"version {old + 1}.*does not hold the values"):
            await bench.adopt(parts)
    else:
        with pytest.raises(RolloutError, match=f"version {old + 1}.*no.such"):
            await bench.engine.update(old + 1, [Patch("no.such", (1,), 0, None, torch.zeros(1))])
    for attempt in (tasks[0], bench.sample(request()), bench.engine.update(old + 1, [])):
        with pytest.raises(RolloutError, match="could not take version"):
            await attempt
    assert set(running[0].versions) == {old} == {bench.engine.version}
