"""What `hkos.toml` may say. docs/configuration.md explains each key."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hkos.abi.syscalls import Priority

Amount = float | str | None
"""A number is a total. `N/hour` and `N/day` are sliding windows."""
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Text = Annotated[str, Meta(min_length=1)]
Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
ServerKind = Literal["vllm", "sglang", "llama", "openai", "anthropic", "other"]

TOOL_TIMEOUT_S = 30
EVICTIONS = "utility", "weighted-lru", "lru", "fifo", "lfu", "clock"
WITNESS_TIMEOUT_S = 5


class Table(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Budgeted(Table, frozen=True):
    risk_budget: Amount = None
    token_budget: Amount = None


class Kernel(Budgeted, frozen=True):
    listen: str = "127.0.0.1:7437"
    window_ms: Annotated[float, Meta(ge=0, le=10_000)] = 50
    aging_ms: Annotated[float, Meta(ge=1, le=3_600_000)] = 2000
    approval_expiry: float | str = "24h"
    approval_webhook: Text | None = None
    approval_webhook_env: Text | None = None
    operators: list[Text] = []


class Audit(Table, frozen=True):
    witness_folders: list[Text] = []
    witness_commands: list[Annotated[list[str], Meta(min_length=1)]] = []
    witness_env: list[Variable] = []
    witness_timeout_s: Annotated[float, Meta(gt=0, le=600)] = WITNESS_TIMEOUT_S
    retention: float | str | None = None
    archive: Text | None = None

    @property
    def folders(self) -> list[str]:
        """The kernel's own, like its state folder."""
        return [*self.witness_folders, *filter(None, [self.archive])]


class Model(Table, frozen=True):
    url: Text | list[Text] | None = None
    """A list is a pool."""
    api: Literal["chat", "responses", "messages"] = "chat"
    model: Text | None = None
    key_env: Text | None = None
    timeout_s: Seconds = 300
    max_concurrent: Positive | None = None
    max_output_tokens: Positive = 4096
    server: ServerKind | None = None
    prefix_cache: bool = True
    share_cache: bool = False
    saved_prompts: Annotated[int, Meta(ge=0, le=4096)] = 16
    fallback: Text | None = None
    max_queue: Positive = 8192
    max_wait_s: Seconds = 600

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or []


class Share(Table, frozen=True):
    to: str
    memory: list[Text] = []
    tools: list[Text] = []


class Domain(Budgeted, frozen=True):
    run_as: Text = "nobody"
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1
    shares: list[Share] = []
    users: list[Text] = []
    approvers: list[Text] | None = None
    """By default, its users."""


class Plugin(Table, frozen=True):
    """What the loader makes of `"FILE.py:FUNCTION"`, since the fast path cannot read the file."""

    path: str
    function: str
    source: str


class Agent(Budgeted, frozen=True):
    domain: str = "default"
    tools: list[Text] = []
    models: list[Text] | None = None
    provider_tools: list[Text] = []
    priority: Priority = "normal"
    context_budget: Positive | None = None
    context_target: Positive | Literal["auto"] | None = None
    eviction: str | Plugin = "utility"
    eviction_batch: Annotated[float, Meta(ge=0, le=0.9)] = 0
    time_budget: float | str | None = None
    approval_wait: float | str | None = None
    observe: bool = False
    read: list[Text] = []
    write: list[Text] = []
    env: dict[str, str] = {}
    hosts: list[Text] = []
    memory_mb: Positive = 4096
    max_processes: Positive = 512
    cpus: Positive | None = None
    cpu_budget: float | str | None = None
    apply_on_success: bool = False


class Tool(Table, frozen=True):
    python: Annotated[str, Meta(pattern=r"^[\w.]+:\w+$")] | None = None
    command: list[str] = []
    description: str = ""
    parameters: dict[str, Any] | None = None
    effect: Literal["read", "reversible", "irreversible"] = "irreversible"
    risk: float | str | None = None
    deny_if: Text | None = None
    approve_if: Text | None = None
    idempotent: bool = False
    targets: list[Text] | None = None
    prose: list[Text] = []
    known: list[Text] = []
    trusted: list[Text] = []
    yaml: bool = False
    confidential: bool = False
    public: bool = False
    read: list[Text] = []
    write: list[Text] = []
    env: dict[str, str] = {}
    hosts: list[Text] = []
    secrets: list[Variable] = []
    domain: Text | None = None
    warm: bool = False
    shared_result: bool = False
    timeout_s: Seconds | None = None
    """By default, its MCP server's, or `TOOL_TIMEOUT_S`."""
    memory_mb: Positive = 1024
    max_output_kb: Annotated[int, Meta(ge=1, le=8192)] = 1024


class Mcp(Table, frozen=True):
    command: list[str] = []
    url: Text | None = None
    key_env: Text | None = None
    pack: Text | None = None
    trust_annotations: bool = False
    read: list[Text] = []
    write: list[Text] = []
    env: dict[str, str] = {}
    hosts: list[Text] = []
    secrets: list[Variable] = []
    domain: Text | None = None
    timeout_s: Seconds = 60
    memory_mb: Positive = 1024


class Memory(Table, frozen=True):
    vectors: bool = True
    model: Text | None = None
    """A hub id or a folder."""
    server: Text | None = None
    """One of `[models]`, in place of a local model."""
    query_prefix: str = ""
    text_prefix: str = ""
    index_mb: Positive = 1024


class Config(Table, frozen=True):
    kernel: Kernel = Kernel()
    models: dict[str, Model] = {}
    domains: dict[str, Domain] = {}
    agents: dict[str, Agent] = {}
    tools: dict[str, Tool] = {}
    mcp: dict[str, Mcp] = {}
    packs: list[Text] = []
    memory: Memory = Memory()
    audit: Audit = Audit()
