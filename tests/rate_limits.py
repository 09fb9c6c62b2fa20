"""A provider with rate limits, on a simulated clock. Run this file for the manual's table.

The real `Model` and its queue call a stand-in in this process. No language model is involved.
"""

import asyncio
import math
import random
import selectors
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

from parallel_teams.budget.clock import Caller
from parallel_teams.budget.resources import Resources
from parallel_teams.models._own_server import HTTPStatusError
from parallel_teams.models.client import Model
from parallel_teams.settings.profile import Profile


def simulated(work):
    """Run a coroutine on a clock that jumps to the next timer."""
    now = 1000.0

    class Jumping(selectors.SelectSelector):
        def select(self, timeout=None):
            nonlocal now
            events = super().select(0)
            if not events:
                assert timeout is not None, "everything waits, and for nothing"
                now += timeout
            return events

    with (
        patch("time.monotonic", lambda: now),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Jumping())) as runner,
    ):
        return runner.run(work)


class Refilling:
    """A token bucket that holds `seconds` of its allowance a minute."""

    def __init__(self, limit, seconds=60):
        self.limit, self.size = limit, limit * seconds / 60
        self.level, self.then, self.used = self.size, 0, 0

    def remaining(self):
        now = time.monotonic()
        self.level = min(self.size, self.level + (now - self.then) * self.limit / 60)
        self.then = now
        return self.level

    def wait(self, cost):
        return (cost - self.remaining()) * 60 / self.limit

    def take(self, cost):
        self.level, self.used = self.remaining() - cost, self.used + cost


class Sliding:
    """No more than `limit` in any minute."""

    def __init__(self, limit):
        self.limit, self.size, self.used, self.taken = limit, limit, 0, deque()

    def remaining(self):
        while self.taken and self.taken[0][0] <= time.monotonic() - 60:
            self.taken.popleft()
        return self.limit - sum(cost for _, cost in self.taken)

    def wait(self, cost):
        short = cost - self.remaining()
        for then, old in self.taken:
            if short > 0 and (short := short - old) <= 0:
                return then + 60 - time.monotonic()
        return 0

    def take(self, cost):
        self.taken.append((time.monotonic(), cost))
        self.used += cost


@dataclass
class Limited:
    """`limits` has any of requests, tokens (OpenAI's), input-tokens and output-tokens."""

    limits: dict
    headers: str = ""  # the pattern of their names
    retry_after: bool = True
    in_words: bool = False  # a refusal's text has the limit
    busy: float = 0  # the share that is refused at random
    seed: int = 0
    answered: list = field(default_factory=list)  # the time, the agent and max_tokens
    refused: int = 0

    def __post_init__(self):
        self.random = random.Random(self.seed)

    def stated(self):
        return {
            self.headers.format(part=part, name=name): str(max(0, int(value)))
            for name, each in self.limits.items()
            for part, value in [("limit", each.limit), ("remaining", each.remaining())]
            if self.headers
        }

    async def __call__(self, response, messages, max_tokens, agent=None, **request):
        tokens, cached, wanted = request.get("size", (1000, 0, 20))
        await asyncio.sleep(self.random.uniform(0.05, 0.15))
        costs = {"requests": 1, "tokens": max(tokens, max_tokens), "output-tokens": 0}
        costs["input-tokens"] = tokens - cached
        waits = {name: each.wait(costs[name]) for name, each in self.limits.items()}
        name = max(waits, key=waits.get, default=None)
        if waits.get(name, 0) > 0 or self.random.random() < self.busy:
            self.refused += 1
            headers = self.stated()
            if self.retry_after:
                headers["retry-after"] = str(math.ceil(max(1, waits.get(name, 0))))
            text = "Too many requests"
            if self.in_words:
                limit, left = self.limits[name].limit, self.limits[name].remaining()
                text = f"on {name} per min (TPM): Limit {limit}, Used {limit - left:.0f}"
            await asyncio.sleep(0.1)
            raise HTTPStatusError(429, headers, text)
        for name, each in self.limits.items():
            each.take(costs[name])
        self.answered.append((time.monotonic(), agent, max_tokens))
        headers, output = self.stated(), min(wanted, max_tokens)
        await asyncio.sleep(2 + output / 60)
        if "output-tokens" in self.limits:
            self.limits["output-tokens"].take(output)
        response.headers, response.message = headers, {"role": "assistant", "content": "Done."}
        response.finish_reason = "length" if output < wanted else "stop"
        details = SimpleNamespace(cached_tokens=cached)
        response.usage = SimpleNamespace(
            prompt_tokens=tokens, completion_tokens=output, prompt_tokens_details=details
        )


OPENAI, ANTHROPIC = "x-ratelimit-{part}-{name}", "anthropic-ratelimit-{name}-{part}"
HELLO = [{"role": "user", "content": "Hello."}]


def model_of(provider, resources=None, **profile):
    resources = resources or Resources(model_calls={"": 256})
    profile = Profile(**{"model": "stand-in"} | profile)
    return Model(profile, resources, listing={"supports_reasoning": True}, complete=provider)


async def play(provider, agents=100, steps=10, models=None):
    """After a trial call, agents make steps. A history starts at 2,000 tokens, and gains up to
    3,000 a step. Half of the replies have under 400 tokens, and one in a hundred over 4,000."""
    models, sizes = models or [model_of(provider)], random.Random(provider.seed)

    async def agent(number):
        model, caller, tokens, cached = models[number % len(models)], Caller(arm=0), 2000, 0
        for _ in range(steps):
            output = math.ceil(sizes.lognormvariate(6, 1))
            fields = {"agent": number, "size": (tokens, cached, output)}
            ceiling = cached + 4 * (tokens - cached)
            replies.append(await model.ask(HELLO, fields, ceiling, caller))
            tokens, cached = tokens + sizes.randrange(3000), tokens
            if len(replies) == agents * steps * 9 // 10:  # after that, too few agents are left
                minutes = (time.monotonic() - began) / 60
                for each in provider.limits.values():
                    shares.append(each.used / (each.size + each.limit * minutes))
            await asyncio.sleep(sizes.uniform(0, 2))

    random.seed(provider.seed)  # of the backoff
    await models[0].ask(HELLO, {}, 4000, Caller())
    replies, shares, began = [], [], time.monotonic()
    await asyncio.gather(*map(agent, range(agents)))
    seconds = provider.answered[-1][0] - began
    halfway = Counter(agent for _, agent, _ in provider.answered[1 : agents * steps // 2])
    return SimpleNamespace(
        replies=replies,
        refused=provider.refused / (provider.refused + len(provider.answered)),
        used=max(shares, default=0),
        minutes=seconds / 60,
        halfway=[halfway[number] for number in range(agents)],
    )


def anthropic_limits():
    tokens = {"input-tokens": Refilling(450_000), "output-tokens": Refilling(90_000)}
    return {"requests": Refilling(1000), **tokens}


CASES = {
    "OpenAI's headers, 500,000 tokens": lambda: Limited(
        {"tokens": Refilling(500_000), "requests": Refilling(500)}, OPENAI
    ),
    "OpenAI's headers, 60 requests": lambda: Limited({"requests": Refilling(60)}, OPENAI),
    "Anthropic's headers, 450,000 in and 90,000 out": lambda: Limited(
        anthropic_limits(), ANTHROPIC
    ),
    "OpenAI's refusals with no headers, 500,000 tokens": lambda: Limited(
        {"tokens": Refilling(500_000)}, in_words=True
    ),
    "Retry-After alone, 500,000 tokens": lambda: Limited({"tokens": Refilling(500_000)}),
    "bare 429s, 60 requests": lambda: Limited({"requests": Refilling(60)}, retry_after=False),
    "Retry-After alone, 60 requests in any minute": lambda: Limited({"requests": Sliding(60)}),
    "bare 429s, 60 requests in any minute": lambda: Limited(
        {"requests": Sliding(60)}, retry_after=False
    ),
}


def measure(case, seed=0):
    provider = CASES[case]()
    provider.seed, provider.random = seed, random.Random(seed)
    return simulated(play(provider))


if __name__ == "__main__":
    for case in CASES:
        runs = [measure(case, seed) for seed in range(10)]
        steps, minutes = min(len(run.replies) for run in runs), max(run.minutes for run in runs)
        refused, used = max(run.refused for run in runs), min(run.used for run in runs)
        print(f"| {case} | {steps:,} | {refused:.1%} | {used:.0%} | {minutes:.0f} |")
