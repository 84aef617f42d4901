"""Agent frameworks as their users write them. Run in an environment of its own: frameworks.py URL FRAMEWORK."""

import asyncio
import json
import sys
from typing import Literal

from pydantic import BaseModel

MODEL = "gpt-3.5-turbo"
QUESTION = "What is the capital of France?"
City = Literal["Paris", "Rome"]


class Capital(BaseModel):
    """The capital of a country."""

    city: City


def langchain(url):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    seen = {}
    for api in "chat", "responses":
        model = ChatOpenAI(
            model=MODEL, base_url=url, api_key="none", temperature=0, max_tokens=40, use_responses_api=api != "chat"
        )
        first, *rest = model.bind_tools([Capital], tool_choice="Capital").stream(QUESTION)
        calling = sum(rest, first)
        result = ToolMessage("Paris", tool_call_id=calling.tool_calls[0]["id"])
        seen[api] = {
            "structured": model.with_structured_output(Capital).invoke(QUESTION).city,
            "calls": [[call["name"], call["args"]] for call in calling.tool_calls],
            "answered": bool(model.invoke([HumanMessage(QUESTION), calling, result], max_tokens=3).text),
        }
    return seen


def openai_agents(url):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    visited = []

    @agents.function_tool
    def visit(city: City) -> str:
        """Visit a city."""
        visited.append(city)
        return f"{city} is the capital of France."

    async def run():
        async with AsyncOpenAI(base_url=url, api_key="none") as client:
            agent = agents.Agent(
                name="guide",
                model=agents.OpenAIResponsesModel(MODEL, client),
                tools=[visit],
                output_type=Capital,
                model_settings=agents.ModelSettings(temperature=0, max_tokens=30, tool_choice="visit"),
            )
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
        return {"visited": visited, "answer": result.final_output.city}

    return asyncio.run(run())


if __name__ == "__main__":
    print(json.dumps({"langchain": langchain, "openai_agents": openai_agents}[sys.argv[2]](sys.argv[1])))
