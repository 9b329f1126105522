"""Turns a folder of safetensors into one GGUF file with 8-bit weights, without torch."""

from pathlib import Path
from typing import Any

import gguf
from msgspec import Struct, json

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.engine.safetensors import tensors

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
Q8 = gguf.GGMLQuantizationType.Q8_0


class Config(Struct, frozen=True):
    model_type: str
    hidden_size: int
    intermediate_size: int
    max_position_embeddings: int
    num_attention_heads: int
    num_hidden_layers: int
    rms_norm_eps: float
    vocab_size: int
    head_dim: int | None = None
    num_key_value_heads: int | None = None
    rope_theta: float = 10_000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        return self.rope_parameters or self.rope_scaling or {}


def check(folder: Path) -> Config:
    """Refuse what cannot be converted. It reads no weights, so it can precede their download."""
    fields = _read(folder / "config.json")
    if (kind := fields.get("model_type")) not in ARCHITECTURES:
        raise Unavailable(f"its type is {kind}, and only {', '.join(ARCHITECTURES)} are converted")
    config = json.decode(json.encode(fields), type=Config)
    if config.rope.get("rope_type", config.rope.get("type", "default")) != "default":
        raise Unavailable("it scales its rotary positions, which the conversion cannot express")
    _splitter(_read(folder / "tokenizer.json"))
    _template(folder)
    return config


def convert(folder: Path, target: Path) -> None:
    config = check(folder)
    # With a temporary file, memory holds one tensor at a time.
    writer = gguf.GGUFWriter(target, config.model_type, use_temp_file=True)
    _add_shape(writer, config)
    _add_tokenizer(writer, config, folder)
    _add_weights(writer, config, folder)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: Config) -> None:
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope.get("rope_theta", config.rope_theta))


def _add_tokenizer(writer: gguf.GGUFWriter, config: Config, folder: Path) -> None:
    tokenizer = _read(folder / "tokenizer.json")
    tokens = [f"[unused {id}]" for id in range(config.vocab_size)]
    kinds = [gguf.TokenType.UNUSED] * config.vocab_size
    for token, id in tokenizer["model"]["vocab"].items():
        tokens[id], kinds[id] = token, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_chat_template(_template(folder))
    settings = _read(folder / "tokenizer_config.json")
    for role, add in {
        "bos_token": writer.add_bos_token_id,
        "eos_token": writer.add_eos_token_id,
        "pad_token": writer.add_pad_token_id,
    }.items():
        if named := settings.get(role):
            add(tokens.index(named if isinstance(named, str) else named["content"]))


def _splitter(tokenizer: dict[str, Any]) -> str:
    """GGUF names the rule that splits text into words. A wrong one would degrade answers unseen."""
    match (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers"):
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]:
            return "smollm"
        case [{"pattern": {"Regex": str(rule)}}, {"type": "ByteLevel"}] if r"|\p{N}| ?" in rule:
            return "qwen2"
    raise Unavailable("its tokenizer is of neither the SmolLM nor the Qwen kind")


def _template(folder: Path) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    if isinstance(template := _read(folder / "tokenizer_config.json").get("chat_template"), str):
        return template
    raise Unavailable("it has no chat template; name an instruction-tuned model")


def _add_weights(writer: gguf.GGUFWriter, config: Config, folder: Path) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    rotary = {"q_proj": config.num_attention_heads, "k_proj": config.kv_heads}
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise Unavailable("it has no safetensors weights")
    for tensor in (tensor for file in files for tensor in tensors(file)):
        name, weights = tensor.name, tensor.whole()
        if not (renamed := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise Unavailable(f"its tensor {name} is unknown")
        if config.model_type == "llama" and (heads := rotary.get(name.split(".")[-2])):
            # GGUF's Llama rotates neighbouring rows, where the hub's pairs a head's two halves.
            halves = weights.reshape(heads, 2, -1, *weights.shape[1:])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            writer.add_tensor(renamed, gguf.quantize(weights, Q8), raw_dtype=Q8)


def _read(file: Path) -> dict[str, Any]:
    if not file.exists():
        raise Unavailable(f"it has no {file.name}")
    return json.decode(file.read_bytes(), type=dict[str, Any])
