"""A loaded model, and the generations that it advances together, one step at a time."""

import itertools
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import DecodeError, Struct, json

from hkos.abi.chat import Prompt, Usage
from hkos.abi.errors import Invalid, KernelError, Unavailable
from hkos_fastpath.inference.engine import messages, output
from hkos_fastpath.inference.engine.messages import Count, Counted, Finished, Piece, Refused
from hkos_fastpath.inference.engine.runtime import cause, genai, openvino
from hkos_fastpath.inference.engine.switchboard import Call
from hkos_fastpath.inference.engine.tokens import Tokens

BLOCK_TOKENS = 32
CACHE_TOKENS = 32 << 10
STEP_TOKENS = 128
"""Callers are heard only between steps. Longer ones read a prompt no faster on a few cores."""
COLDEST = 0.01
"""Sampling below this temperature overflows, and would be greedy anyway."""


class _Config(Struct, frozen=True):
    max_position_embeddings: int


@dataclass
class _Job:
    call: Call
    handle: genai.py_openvino_genai.GenerationHandle
    reader: output.Reader
    prompt_tokens: int
    tokens: int = 0
    ended: bool = False


class Batch:
    def __init__(self, folder: Path) -> None:
        scheduling = genai.SchedulerConfig()
        scheduling.enable_prefix_caching = True
        scheduling.num_kv_blocks = CACHE_TOKENS // BLOCK_TOKENS
        scheduling.max_num_batched_tokens = STEP_TOKENS
        # The cores are shared with the kernel and its agents, so threads must be free to move.
        properties = {"ENABLE_CPU_PINNING": False}
        try:
            config = json.decode((folder / "config.json").read_bytes(), type=_Config)
            self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
            tokenizer = self._pipeline.get_tokenizer()
            self._tokens = Tokens(tokenizer)
            self._tokens.of(Prompt([{"role": "user", "content": "Is there a chat template?"}]))
        except (OSError, DecodeError, Invalid, RuntimeError) as fault:
            raise Unavailable(f"the engine cannot load {folder}: {cause(fault)}") from fault
        self._window = min(config.max_position_embeddings, CACHE_TOKENS - BLOCK_TOKENS)
        self._ends = {tokenizer.get_eos_token_id(), *self._pipeline.get_config().stop_token_ids}
        self._ids = itertools.count()
        self._jobs: list[_Job] = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs) or self._pipeline.has_non_finished_requests()

    def take(self, call: Call, body: bytes) -> None:
        try:
            request = messages.requests.decode(body)
            ids = self._tokens.of(request.prompt)
            if isinstance(request, Count):
                call.send(Counted(len(ids)))
            else:
                self._start(call, request.prompt, ids)
        except KernelError as error:
            call.send(Refused(error.refusal()))
        except (ValueError, TypeError, RecursionError) as fault:
            call.send(Refused(Invalid.because(f"the engine cannot take this prompt: {fault}")))

    def step(self) -> None:
        """Raises Unavailable if the pipeline breaks, from which it never recovers."""
        for job in self._jobs:
            if not job.call.open:
                job.handle.cancel()
        self._jobs = [job for job in self._jobs if job.call.open]
        try:
            self._pipeline.step()
        except RuntimeError as fault:
            error = Unavailable(f"the engine failed, and is loading again: {cause(fault)}")
            for job in self._jobs:
                job.call.send(Refused(error.refusal()))
            raise error from fault
        self._jobs = [job for job in self._jobs if self._relay(job)]

    def _start(self, call: Call, prompt: Prompt, ids: list[int]) -> None:
        if (room := self._window - len(ids)) < 1:
            raise Invalid(
                f"a prompt of {len(ids)} tokens leaves no room in the model's window of "
                f"{self._window}; shorten it"
            )
        reader = output.Reader(prompt)
        config = genai.GenerationConfig()
        config.max_new_tokens = min(prompt.max_tokens or room, room)
        config.stop_token_ids = self._ends
        if prompt.temperature and prompt.temperature >= COLDEST:
            config.do_sample = True
            config.temperature = prompt.temperature
            config.top_p = max(prompt.top_p or 1, 1e-6)
            config.rng_seed = secrets.randbits(32) if prompt.seed is None else prompt.seed % 2**32
        if grammar := output.grammar(prompt):
            config.structured_output_config = genai.StructuredOutputConfig(grammar=grammar)
        tensor = openvino.Tensor(np.array([ids], np.int64))
        try:
            handle = self._pipeline.add_request(next(self._ids), tensor, config)
        except RuntimeError as fault:
            raise Invalid(f"the engine cannot take this prompt: {cause(fault)}") from None
        self._jobs.append(_Job(call, handle, reader, len(ids)))

    def _relay(self, job: _Job) -> bool:
        """Pass on what the last step wrote, and say whether more is to come."""
        while job.handle.can_read():
            for written in job.handle.read().values():
                for id in written.generated_ids:
                    job.tokens += 1
                    job.ended = id in self._ends
                    text = "" if job.ended else job.reader.feed(self._tokens.spell(id))
                    job.call.send(Piece(text, job.tokens))
        status = job.handle.get_status()
        if status == genai.GenerationStatus.RUNNING:
            if not job.reader.stopped:
                return True
            job.handle.cancel()
        job.call.send(self._conclude(job, status))
        return False

    def _conclude(self, job: _Job, status: genai.GenerationStatus) -> Finished | Refused:
        if status == genai.GenerationStatus.IGNORED:
            return Refused(Unavailable.because("the engine ran out of cache; try again"))
        if held := job.reader.flush():
            job.call.send(Piece(held, job.tokens))
        usage = Usage(job.prompt_tokens, job.tokens)
        try:
            return Finished(job.reader.reply(usage, cut_off=not job.ended))
        except (DecodeError, RecursionError) as fault:
            return Refused(Unavailable.because(f"the model wrote a malformed call: {fault}"))
