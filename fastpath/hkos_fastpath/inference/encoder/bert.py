"""A sentence-transformers model of the BERT family, run by OpenVINO straight from its weights.

Such models are published as safetensors, and exporting one to another form needs torch.
"""

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import DecodeError, Struct, json
from tokenizers import Tokenizer, Truncation

from hkos.abi.errors import Unavailable
from hkos_fastpath.inference.encoder.files import WEIGHTS
from hkos_fastpath.inference.engine.runtime import cause, op, openvino
from hkos_fastpath.inference.engine.safetensors import Tensor, tensors

Node = Any
MAX_TOKENS = 512
THREADS = max(1, min(4, len(os.sched_getaffinity(0)) // 2))
PROPERTIES = {"ENABLE_CPU_PINNING": False, "INFERENCE_NUM_THREADS": THREADS}
"""The cores are shared with the kernel and its agents, and a short text gains from few."""


class _Config(Struct, frozen=True):
    model_type: Literal["bert", "roberta", "xlm-roberta"]
    hidden_act: Literal["gelu"]
    hidden_size: int
    num_attention_heads: int
    num_hidden_layers: int
    max_position_embeddings: int
    layer_norm_eps: float = 1e-12
    pad_token_id: int = 0
    position_embedding_type: Literal["absolute"] = "absolute"


class _Pooling(Struct, frozen=True):
    pooling_mode_cls_token: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode: str = ""


class _Module(Struct, frozen=True):
    type: str


class Bert:
    def __init__(self, folder: Path) -> None:
        try:
            self._config = config = json.decode((folder / "config.json").read_bytes(), type=_Config)
            self._pools_first = _pools_first(folder)
            self._tensors = {_plain(each): each for each in tensors(folder / WEIGHTS)}
            # RoBERTa numbers its positions from just after its padding's id.
            first = 0 if config.model_type == "bert" else config.pad_token_id + 1
            self._words = self._tensors["embeddings.word_embeddings.weight"]
            self._places = self._tensors["embeddings.position_embeddings.weight"].whole()[first:]
            self._segment = self._tensors["embeddings.token_type_embeddings.weight"].rows([0])
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer.padding = None
            tokenizer.truncation = Truncation(min(MAX_TOKENS, len(self._places)))
            self._tokenizer = tokenizer.compile()
            self._run = openvino.Core().compile_model(self._graph(), "CPU", PROPERTIES)
        except (OSError, DecodeError, ValueError, LookupError, RuntimeError) as fault:
            raise Unavailable(
                f"the embedding model does not load ({cause(fault)}); name a BERT, RoBERTa or"
                " XLM-RoBERTa model under [memory], or a server"
            ) from fault

    def embed(self, text: str) -> list[float]:
        """One text at a time, so that nothing is padded, and no vector depends on its company."""
        ids = list(self._tokenizer.encode(text).ids)
        given = self._words.rows(ids) + self._places[: len(ids)] + self._segment
        states = self._run(given[np.newaxis])[0][0]
        vector: list[float] = (states[0] if self._pools_first else states.mean(axis=0)).tolist()
        return vector

    def _graph(self) -> Any:
        given = op.parameter([1, -1, self._config.hidden_size], np.float32)
        states = self._norm(given, "embeddings.LayerNorm")
        for layer in (f"encoder.layer.{n}" for n in range(self._config.num_hidden_layers)):
            attended = self._attend(states, f"{layer}.attention.self")
            states = self._rejoin(states, attended, f"{layer}.attention.output")
            wide = op.gelu(self._dense(states, f"{layer}.intermediate.dense"), "erf")
            states = self._rejoin(states, wide, f"{layer}.output")
        return openvino.Model([states], [given])

    def _attend(self, states: Node, name: str) -> Node:
        def by_head(part: str) -> Node:
            shape = [0, 0, self._config.num_attention_heads, -1]
            split = op.reshape(self._dense(states, f"{name}.{part}"), shape, special_zero=True)
            return op.transpose(split, [0, 2, 1, 3])

        mixed = op.scaled_dot_product_attention(*map(by_head, ("query", "key", "value")))
        whole = [0, 0, self._config.hidden_size]
        return op.reshape(op.transpose(mixed, [0, 2, 1, 3]), whole, special_zero=True)

    def _rejoin(self, states: Node, branch: Node, name: str) -> Node:
        return self._norm(op.add(states, self._dense(branch, f"{name}.dense")), f"{name}.LayerNorm")

    def _dense(self, states: Node, name: str) -> Node:
        product = op.matmul(states, self._constant(f"{name}.weight"), False, True)
        return op.add(product, self._constant(f"{name}.bias"))

    def _norm(self, states: Node, name: str) -> Node:
        axes = op.constant([-1], np.int64)
        standard = op.mvn(states, axes, True, self._config.layer_norm_eps, "inside_sqrt")
        scaled = op.multiply(standard, self._constant(f"{name}.weight"))
        return op.add(scaled, self._constant(f"{name}.bias"))

    def _constant(self, name: str) -> Node:
        return op.constant(self._tensors[name].whole().copy())


def _plain(tensor: Tensor) -> str:
    return tensor.name.removeprefix("bert.").removeprefix("roberta.")


def _pools_first(folder: Path) -> bool:
    """Whether a text's vector is its first token's, and not the mean of all."""
    for module in json.decode((folder / "modules.json").read_bytes(), type=list[_Module]):
        if (kind := module.type.rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            raise ValueError(f"it has a {kind} module")
    said = json.decode((folder / "1_Pooling" / "config.json").read_bytes(), type=_Pooling)
    first = said.pooling_mode_cls_token or said.pooling_mode == "cls"
    if first == (said.pooling_mode_mean_tokens or said.pooling_mode == "mean"):
        raise ValueError("it pools by neither the first token nor the mean")
    return first
