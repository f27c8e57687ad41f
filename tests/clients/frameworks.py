"""Runs one agent in each framework, with its defaults, against the server whose URL and key it is given."""

import asyncio
import json
import os
import sys

_, URL, KEY = sys.argv
os.environ |= {
    "OPENAI_BASE_URL": URL,
    "OPENAI_API_BASE": URL,
    "OPENAI_API_KEY": KEY,
    "ANTHROPIC_API_KEY": KEY,
}
os.environ |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), URL.removesuffix("/v1"))
# So that they reach nothing but that server.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
}
os.environ |= {"LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
QUESTION = "Is it sunny?"
asked = []


def weather(city: str, days: int) -> str:
    """The weather in a city."""
    asked.append(city)
    return "Sun"


async def agents_sdk(api, streams):
    import agents

    agents.set_default_openai_api(api)
    agent = agents.Agent(
        "Forecaster", instructions="Be brief.", model="tiny", tools=[agents.function_tool(weather)]
    )
    if not streams:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    async for _ in (run := agents.Runner.run_streamed(agent, QUESTION)).stream_events():
        pass
    return run.final_output


async def pydantic_ai(api, streams):
    from pydantic_ai import Agent

    agent = Agent(f"{api}:tiny", tools=[weather])
    if not streams:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as run:
        return await run.get_output()


async def langchain(api, streams):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    provider, settings = ("openai", {"use_responses_api": True}) if api == "responses" else (api, {})
    agent = create_agent(init_chat_model(f"{provider}:tiny", streaming=streams, **settings), [weather])
    return (await agent.ainvoke({"messages": [("user", QUESTION)]}))["messages"][-1].text


async def litellm(api, streams):
    import litellm

    parameters = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        reply = litellm.completion(f"{api}/tiny", messages, tools=tools, stream=streams)
        messages.append(
            message := (litellm.stream_chunk_builder(list(reply)) if streams else reply).choices[0].message
        )
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            messages.append(
                {
                    "role": "tool",
                    "tool_call_id": call.id,
                    "content": weather(**json.loads(call.function.arguments)),
                }
            )


APIS = {
    agents_sdk: ["responses", "chat_completions"],
    pydantic_ai: ["openai-responses", "openai-chat", "anthropic"],
    langchain: ["openai", "responses", "anthropic"],
    litellm: ["openai", "anthropic"],
}


async def main():
    results = {}
    for framework, api, streams in (
        (f, api, streams) for f in APIS for api in APIS[f] for streams in (False, True)
    ):
        asked.clear()
        try:
            answer = await framework(api, streams)
        except Exception as error:
            answer = repr(error)
        results[f"{framework.__name__}, {api}, {streams=}"] = [*asked], answer
    return results


out, sys.stdout = sys.stdout, sys.stderr  # some of them print
json.dump(asyncio.run(main()), out)
