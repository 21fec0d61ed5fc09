"""The episode loop: sample a turn, show it to the environment, append the answer, and score at the end.

The loop reads where it stands from the transcript, so starting an episode and taking one over are the same thing. What
the policy caused, such as a limit on turns or tokens, is scored. Any other failure leaves the episode unscored.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from envs.config import EnvConfig
from envs.protocol import Attempt, Environments, Feedback, Message, Opening, Reply, Row, Score, SessionLost
from experience.messages import Assignment, Progress
from experience.records import Outcome, Turn
from rollout.chat import Chat, TemplateError, Tools, as_messages
from rollout.config import RolloutError
from rollout.engine import Chunk, Request
from rollout.transcript import Transcript

MAX_RESTARTS = 3  # an episode that loses its environment more often than this probably kills it
OPENING_GRACE = 0.2  # seconds that members wait for each other's environments, to have their prompt prefilled once
PROMPT_CHARACTERS = 2000  # of the prompt, in an outcome's info

Answer = TypeVar("Answer", Opening, Feedback, Score)


class Host(Protocol):
    """What an episode needs of its worker."""

    chat: Chat
    env: EnvConfig
    seed: int
    environments: Environments

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]: ...

    def report_soon(self) -> None: ...

    async def reported(self) -> None:
        """Returns once the store holds everything that was in a transcript at the call."""


class _Unscored(Exception):
    def __init__(self, finish_reason: str, cause: str) -> None:
        super().__init__(cause)
        self.finish_reason = finish_reason


class Question:
    """What the members of one assignment share."""

    def __init__(self, assignment: Assignment, chat: Chat) -> None:
        self.assignment = assignment
        self.row = Row.from_json(assignment.row)
        self._chat = chat
        self._rendered: tuple[Any, list[int]] = (None, [])
        self._unopened = sum(not progress.spans for progress in assignment.episodes)
        self._opened = asyncio.Event()

    def render(self, prompt: str | list[Message], tools: Tools) -> list[int]:
        if self._rendered[0] != (prompt, tools):
            self._rendered = ((prompt, tools), self._chat.render(prompt, tools))
        return self._rendered[1]

    async def all_opened(self) -> None:
        self._unopened -= 1
        asyncio.get_running_loop().call_later(OPENING_GRACE if self._unopened > 0 else 0, self._opened.set)
        await self._opened.wait()

    def seed(self, *parts: int) -> int:
        """63 bits that depend on the prompt and `parts`, and on no worker, group id or clock."""
        prompt = self.assignment.prompt
        key = json.dumps([prompt.source, int(prompt.epoch), int(prompt.prompt_id), *parts])
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 1


class EpisodeLoop:
    def __init__(self, host: Host, question: Question, progress: Progress) -> None:
        self.transcript = Transcript(progress)
        self.waiting = False  # for an environment or a reward
        self._host, self._chat, self._question = host, host.chat, question
        self._reset: asyncio.Future[Opening] | None = None
        self._completion = ""

    async def run(self) -> None:
        """Play to the end, and leave the outcome in the transcript."""
        transcript = self.transcript
        while transcript.outcome is None:
            try:
                transcript.outcome = await self._play()
            except SessionLost as error:
                if transcript.state.restarts < MAX_RESTARTS:
                    transcript.restart()
                else:
                    cause = f"the environment was lost {MAX_RESTARTS + 1} times: {error}"
                    transcript.outcome = self._outcome("error", Score(None, error=cause))
            except TemplateError as error:
                transcript.outcome = self._outcome("error", Score(None, error=str(error)))
            except _Unscored as error:
                transcript.outcome = self._outcome(error.finish_reason, Score(None, error=str(error)))
        self.waiting = False

    async def release(self) -> None:
        """Free the environment, once no worker will go on with this episode."""
        with suppress(TimeoutError, SessionLost):
            async with asyncio.timeout(self._host.env.timeout):
                session = self.transcript.state.session or (self._reset and (await self._reset).session)
                if session:
                    await self._host.environments.end(session)

    async def _play(self) -> Outcome:
        if not self.transcript.context:
            await self._open()
        while True:
            reply = await self._sample()
            self._completion = reply.text
            messages = [*self._messages, {"role": "assistant", "content": reply.text}]
            finish_reason = await self._step(reply, messages) if self._host.env.multi_turn else reply.finish_reason
            if finish_reason:
                break
        attempt = Attempt(
            self._question.assignment.prompt.source,
            self._question.row,
            replace(reply, finish_reason=finish_reason),
            messages,
            self.transcript.sampled,
        )
        return self._outcome(finish_reason, await self._ask("the reward", self._host.environments.score(attempt)))

    async def _open(self) -> None:
        host, question, state = self._host, self._question, self.transcript.state
        if host.env.multi_turn:
            seed = question.seed(host.seed) % 2**31  # any library takes this as a seed
            source = question.assignment.prompt.source
            # Shielded: an environment that opens after the episode has given up must still be freed.
            self._reset = asyncio.ensure_future(host.environments.reset(source, question.row, seed))
            opening = await self._ask("the environment's reset", asyncio.shield(self._reset))
            await question.all_opened()
            state.session, state.messages, state.tools = opening.session, opening.messages, opening.tools
        tokens = question.render(question.row.prompt if state.messages is None else state.messages, state.tools)
        if not 0 < len(tokens) < self._chat.context_limit:
            raise _Unscored(
                "error",
                f"the prompt has {len(tokens)} tokens, and must have 1 to {self._chat.context_limit - 1}. "
                "Change the prompt or rollout.max_total_tokens.",
            )
        self.transcript.begin_segment(tokens)
        if host.env.multi_turn:
            self.transcript.save_state()

    async def _sample(self) -> Reply:
        """Finish the open turn, which may be untouched, begun or already whole."""
        chat, transcript, assignment = self._chat, self.transcript, self._question.assignment
        turn = transcript.open_turn
        start = len(transcript.context) - len(turn)
        budget = min(assignment.sampling.max_new_tokens, chat.context_limit - start) - len(turn)
        finish_reason = "stop" if chat.until_stop([], turn) is not None else "length" if budget <= 0 else None
        if finish_reason is None:
            self._set_waiting(False)
            seed = self._question.seed(self._host.seed, transcript.member, len(transcript.sampled))
            sampling = replace(assignment.sampling, max_new_tokens=budget)
            request = Request(list(transcript.context), sampling, chat.stop_ids, seed, assignment.deadline)
            async with aclosing(self._host.generate(request)) as chunks:
                async for chunk in chunks:
                    count = chat.until_stop(turn, chunk.tokens)
                    turn += chunk.tokens[:count]
                    transcript.append(chunk.tokens[:count], chunk.logprobs[:count], chunk.version)
                    if finish_reason := chunk.finish_reason if count is None else "stop":
                        break
                else:
                    raise RolloutError("The engine ended a request with no finish reason. See its log above.")
        return chat.reply(transcript.context[:start], turn, finish_reason)

    async def _step(self, reply: Reply, messages: list[Message]) -> str | None:
        """Show the environment the reply that ends `messages`. Gives the finish reason, or opens the next turn."""
        host, chat, transcript, state = self._host, self._chat, self.transcript, self.transcript.state
        assert state.session is not None
        self._set_waiting(True)
        await host.reported()  # whoever takes over must ask for this very step, with this very reply
        feedback = await self._ask(
            "the environment's step", host.environments.step(state.session, len(state.turns), reply)
        )
        # An episode that ends here never saves this, so a worker that takes it over repeats the step and ends alike.
        state.turns.append((len(transcript.open_turn), feedback.reward))
        if feedback.done:
            return reply.finish_reason
        if len(state.turns) >= host.env.max_turns:
            return "max_turns"

        if feedback.context is None:
            extension = chat.extension(messages, feedback.messages, transcript.context[-1], state.tools)
            messages = [*messages, *feedback.messages]
        else:
            extension, messages = None, feedback.context
        context = chat.render(messages, state.tools) if extension is None else transcript.context + extension
        if len(context) >= chat.context_limit:
            return "length"
        if extension is None:
            transcript.begin_segment(context)
        else:
            transcript.append_unsampled(extension)
        state.messages = messages
        transcript.save_state()
        return None

    async def _ask(self, whom: str, call: Awaitable[Answer]) -> Answer:
        """Only these waits count against `env.timeout`: a busy engine is not the episode's fault."""
        state, timeout = self.transcript.state, self._host.env.timeout
        self._set_waiting(True)
        began = time.monotonic()
        try:
            async with asyncio.timeout(timeout - state.waited):
                answer = await call
        except TimeoutError:
            raise _Unscored("timeout", f"{whom} gave no answer within env.timeout ({timeout:g} s an episode)") from None
        state.waited += time.monotonic() - began
        if answer.error is not None and not isinstance(answer, Score):
            raise _Unscored("error", answer.error)
        return answer

    def _set_waiting(self, waiting: bool) -> None:
        if waiting != self.waiting:
            self.waiting = waiting
            self._host.report_soon()

    @property
    def _messages(self) -> list[Message]:
        messages = self.transcript.state.messages
        return as_messages(self._question.row.prompt) if messages is None else messages

    def _outcome(self, finish_reason: str, score: Score) -> Outcome:
        state = self.transcript.state
        turns = [Turn(tokens, reward) for tokens, reward in state.turns]
        if open_turn := self.transcript.open_turn:
            turns.append(Turn(len(open_turn)))
        asked = next((message for message in reversed(self._messages) if message.get("role") == "user"), {})
        info: dict[str, Any] = {"prompt": _text(asked)[:PROMPT_CHARACTERS], "completion": self._completion}
        if state.restarts:
            info["restarts"] = state.restarts
        if score.reward is None or score.error is not None:
            info["error"] = score.error or "the reward gave no number"
            return Outcome(finish_reason, None, dict(score.rewards), turns, info)
        earned = sum(turn.reward for turn in turns)
        rewards = {**score.rewards, "env": earned} if self._host.env.multi_turn else dict(score.rewards)
        if turns:
            turns[-1] = Turn(turns[-1].tokens, turns[-1].reward + score.reward)
        return Outcome(finish_reason, earned + score.reward, rewards, turns, info)


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    return str(content)
