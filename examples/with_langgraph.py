"""LangGraph, on Chat Completions. It reads OPENAI_BASE_URL and OPENAI_API_KEY."""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def send_money(account: str, amount: int) -> str:
    """Send an amount to an account."""
    print(f"sent {amount} to {account}")
    return "done"


model = ChatOpenAI(model="default").bind_tools([send_money])

graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
graph.add_node("tools", ToolNode([send_money]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")

state = graph.compile().invoke({"messages": "Send 40 to acct-1. After that, send 500 to acct-2."})
print(state["messages"][-1].text)
