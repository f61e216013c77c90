"""An agent that has to look in a box and name the colour of the ball: python agent.py RECORDER_URL

`play` is an ordinary agent on OpenAI's client. The rest runs it in episodes and scores it, until the run ends.
"""

import asyncio
import itertools
import random
import sys
from contextlib import suppress

import openai

from datastream import wire
from datastream.engine import Recorder

COLOURS = ("red", "green", "blue", "yellow")
QUESTION = "What colour is the ball?"
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
GROUP_SIZE, EPISODES_AT_ONCE = 8, 32


async def play(client, colour):
    """Return whether the agent looked, and its answer."""
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        response = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=1)
        message = response.choices[0].message
        if not message.tool_calls:
            break
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": colour}]
    return len(messages) > 1, message.content


async def work(recorder, client, tasks):
    for group, colour in tasks:
        async with recorder.episode(group_id=group, group_size=GROUP_SIZE) as episode:
            has_looked, answer = await play(client.with_options(base_url=episode.base_url), colour)
            episode.reward = has_looked * (0.1 + 0.2 * (answer in COLOURS) + 0.7 * (answer == colour))


def tasks():
    colours = random.Random(0)
    for number in itertools.count():
        yield from [(f"box-{number}", colours.choice(COLOURS))] * GROUP_SIZE


async def main(url):
    recorder, shared_tasks = Recorder(url), tasks()
    # The retries outlast a restart of the recorder.
    async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=10) as client:
        await asyncio.gather(*(work(recorder, client, shared_tasks) for _ in range(EPISODES_AT_ONCE)))


if __name__ == "__main__":
    with suppress(wire.RunEndedError):
        asyncio.run(main(sys.argv[1]))
