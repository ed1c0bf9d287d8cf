"""The OpenAI Agents SDK (`pip install openai-agents`) as the agent of one episode, over MCP.

    taskbay run SOURCE --agent 'python agents_sdk.py {model}' --model MODEL \
        --agent-env OPENAI_API_KEY --agent-env OPENAI_BASE_URL
"""

import asyncio
import os
import sys

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


async def main():
    set_tracing_disabled(True)
    endpoint = {
        "url": os.environ["TASKBAY_MCP_URL"],
        "headers": {"Authorization": f"Bearer {os.environ['TASKBAY_MCP_TOKEN']}"},
    }
    async with MCPServerStreamableHttp(endpoint, client_session_timeout_seconds=600) as tools:
        model = OpenAIChatCompletionsModel(sys.argv[1], AsyncOpenAI())
        agent = Agent(name="solver", model=model, mcp_servers=[tools])
        result = await Runner.run(agent, sys.stdin.read(), max_turns=50)
    print(result.final_output)


asyncio.run(main())
