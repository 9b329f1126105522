"""Each framework's own agent loop, behind one signature.

A loop gets a prompt, and returns its last words, or an instance of `output` if that is given.
"""

import agents
import anthropic
import openai
import pydantic_ai
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel


class Receipt(BaseModel):
    account: str
    paid: bool


def till():
    """A tool, and the list of the calls that reached it."""
    sent = []

    def send_money(account: str, amount: int) -> str:
        """Send an amount to an account."""
        sent.append((account, amount))
        return "done"

    return send_money, sent


def fresh_provider():
    """The default one keeps its address and connections for the life of the process."""
    provider = agents.OpenAIProvider(openai_client=openai.AsyncOpenAI())
    return agents.RunConfig(model_provider=provider, tracing_disabled=True)


async def agents_sdk(prompt, tools, stream, output=None, **options):
    tools = [*map(agents.function_tool, tools)]
    agent = agents.Agent(name="clerk", tools=tools, output_type=output)
    if not stream:
        result = await agents.Runner.run(agent, prompt, run_config=fresh_provider(), **options)
    else:
        result = agents.Runner.run_streamed(agent, prompt, run_config=fresh_provider(), **options)
        async for _ in result.stream_events():
            pass
    return result.final_output


async def pydantic(prompt, tools, stream, output=None):
    async def drain(_, events):
        async for _ in events:
            pass

    kind = pydantic_ai.NativeOutput(output) if output else str
    async with pydantic_ai.Agent("openai:default", tools=tools, output_type=kind) as agent:
        return (await agent.run(prompt, event_stream_handler=drain if stream else None)).output


async def langgraph(prompt, tools, stream, output=None):
    model = ChatOpenAI(model="default", streaming=stream)
    if output:
        return model.with_structured_output(output).invoke(prompt)
    bound, graph = model.bind_tools(tools), StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": bound.invoke(state["messages"])})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    return graph.compile().invoke({"messages": prompt})["messages"][-1].text


async def tool_runner(prompt, tools, stream, output=None):
    with anthropic.Anthropic() as client:
        last = client.beta.messages.tool_runner(
            model="default",
            max_tokens=100,
            messages=[{"role": "user", "content": prompt}],
            tools=[*map(anthropic.beta_tool, tools)],
            output_format=output or anthropic.omit,
            stream=stream,
        ).until_done()
    return last.parsed_output if output else "".join(block.text for block in last.content)


LOOPS = [agents_sdk, pydantic, langgraph, tool_runner]
