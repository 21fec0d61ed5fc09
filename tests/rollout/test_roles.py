"""Several roles in an episode, cues, and a worker that gives a group back."""

import asyncio
import itertools
from dataclasses import replace

from offbeat.envs.protocol import Cue, Feedback
from offbeat.experience.records import Turn
from offbeat.rollout.worker import ServedPolicy
from tests.rollout.scenes import (
    Game,
    MemoryStore,
    ScriptedEngine,
    StoreDied,
    assignment,
    game_config,
    ids,
    make_worker,
    play,
    sampled,
    serve,
    texts,
    tiny_chat,
    until,
)
from tests.rollout.test_worker import chain_to, syncing_engine


def said(text):
    return [{"role": "user", "content": text}]


class Debate(Game):
    """pro, con, pro."""

    def feedback(self, turn):
        return [
            Feedback(said("against?"), 1.0, cue=Cue("con", max_tokens=2), rewards={"con": 0.25}),
            Feedback(said("more?"), 2.0, cue=Cue("pro", stop=("y",)), rewards={"pro": 4.0}),
            Feedback([], 8.0, done=True, rewards={"con": 0.5}),
        ][turn]


def debaters():
    replies = {"pro": "yes<eos>", "con": "never<eos>"}
    return [ServedPolicy(ScriptedEngine(ids(reply)), tiny_chat(), None, [role]) for role, reply in replies.items()]


def test_each_role_has_its_own_conversation_engine_limits_and_reward():
    episode = play(debaters(), environments=Debate(), env=game_config())
    assert [span.role for span in episode.merged()] == ["pro", "con"]
    assert texts(episode) == [
        "<user>hi<eos><assistant>yes<eos><user>more?<eos><assistant>y",
        "<user>against?<eos><assistant>ne",
    ]
    pro, con = episode.outcome.roles["pro"], episode.outcome.roles["con"]
    assert (pro.turns, pro.reward, pro.finish_reason) == ([Turn(4, 5.0), Turn(1, 9.0)], 14.0, "stop")  # with the score
    assert (con.turns, con.reward, con.finish_reason) == ([Turn(2, 3.75)], 3.75, "length")
    assert (episode.outcome.reward, con.info["completion"]) == ((14 + 3.75) / 2, "ne")


def test_roles_handed_over_at_any_reported_point_end_the_same():
    settings = {"env": game_config(), "report_interval": 1e-9}
    whole = play(debaters(), environments=Debate(), **settings)
    for heard in itertools.count():
        game, store = Debate(), MemoryStore(assignment())
        store.dies_after = heard
        try:
            asyncio.run(serve(make_worker(debaters(), store, game, **settings)))
            break
        except StoreDied:
            episode = play(debaters(), replace(assignment(), episodes=[store.episodes[0, 0]]), game, **settings)
        assert texts(episode) == texts(whole)
        assert [own.turns for own in episode.outcome.roles.values()] == [
            own.turns for own in whole.outcome.roles.values()
        ]
    assert heard > 5


def test_a_role_that_no_policy_plays_leaves_the_episode_unscored():
    outcome = play(debaters()[:1], environments=Debate(), env=game_config()).outcome
    assert outcome.reward is None and "'con'. The roles are: pro." in outcome.info["error"]


def test_a_recalled_group_is_returned_with_all_its_tokens_and_its_environment_open():
    async def script():
        await until(lambda: engine.tokens_sampled > 3)
        store.recalled = [0]
        await until(lambda: any(report.returned == [0] for report in store.reports))
        assert not worker.episodes and not engine.running

    engine, game, store = ScriptedEngine(ids("a"), delay=0.005), Game(turns=1), MemoryStore(assignment())
    worker = make_worker(engine, store, game, env=game_config(), report_interval=60)
    asyncio.run(serve(worker, script))
    so_far = store.episodes[0, 0]
    assert 3 < len(sampled(so_far)) == engine.tokens_sampled < 32 and not game.ended
    episode = play(ScriptedEngine(ids("a")), replace(assignment(), episodes=[so_far]), game, env=game_config())
    assert len(sampled(episode)) == 32 and game.ended == ["game/0"]


def test_without_partial_rollouts_each_episode_has_one_version(tmp_path):
    async def script():
        await until(lambda: engine.tokens_sampled)
        store.head = 1
        await until(lambda: not worker._may_begin.is_set())
        store.queued = [second]
        await until(lambda: store.finished)

    store = MemoryStore(assignment(), second := assignment(group_id=1), chain=chain_to(tmp_path, 1))
    store.queued.pop()
    engine = syncing_engine(delay=0.003)
    worker = make_worker(engine, store, partial=False)
    asyncio.run(serve(worker, script))
    assert [set(each.merged()[0].versions[5:].tolist()) for each in store.episodes.values()] == [{0}, {1}]
