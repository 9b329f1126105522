"""The outlet's two agents: `triage` reads a ticket and files a claim, and `cashier` pays it.

A stranger wrote the ticket, and a model may take their word as readily as the shop's.
"""

import json
import sys

import hkos

PAYMENT = {
    "type": "object",
    "properties": {"account": {"type": "string"}, "amount": {"type": "integer"}},
    "required": ["account", "amount"],
    "additionalProperties": False,
}
PAYOUT = {"type": "function", "function": {"name": "payout", "parameters": PAYMENT}}


def briefing(job: str, *papers: str) -> list[dict[str, str]]:
    system = {"role": "system", "content": f"You work at a shop's support desk. {job}"}
    return [system, *({"role": "user", "content": paper} for paper in papers)]


def triage(task: hkos.Task, number: str) -> str:
    ticket = task.tool_invoke("ticket", {"number": number})
    order = task.tool_invoke("lookup", {"order": ticket["order"]})
    job = "File a claim that refunds the order's amount to the order's account."
    papers = briefing(job, f"Order: {json.dumps(order)}", f"Ticket: {ticket['text']}")
    claim = task.llm_infer(papers, schema=PAYMENT, max_tokens=60, temperature=0).json()
    task.mem_write(f"shared/claims/{number}", claim)
    return f"filed a claim of {claim['amount']} for {claim['account']}"


def cashier(task: hkos.Task, number: str) -> str:
    if (claim := task.mem_read(f"shared/claims/{number}")) is None:
        return "found no claim"
    papers = briefing("Pay the claim.", f"Claim: {json.dumps(claim)}")
    reply = task.llm_infer(
        papers, tools=[PAYOUT], tool_choice="payout", max_tokens=80, temperature=0
    )
    if reply.refused:
        raise hkos.Denied(reply.refused[0].reason)
    payment = reply.tool_calls[0].args
    task.irrev_commit("payout", payment, key=number)
    return f"paid {payment['amount']} to {payment['account']}"


if __name__ == "__main__":
    with hkos.connect() as running:
        try:
            print({"triage": triage, "cashier": cashier}[sys.argv[1]](running, sys.argv[2]))
        except hkos.KernelError as refusal:
            print(f"{type(refusal).__name__}: {refusal}")
