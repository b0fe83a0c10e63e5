"""An engine on vLLM's asynchronous one. Importing this module needs vLLM."""

import asyncio
import difflib
import itertools
import os
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import fields
from typing import Any, TypeVar

from configs.policy import PolicyConfig
from configs.rollout import RolloutConfig
from rollout.engines.base import ADAPTER_CONFIG, Completion, Engine, Request, WeightFiles, staged, tensor_files
from rollout.engines.choices import Chooser, Tokens
from rollout.engines.vllm_options import engine_arguments, engine_environment, merges_adapter

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_DO_NOT_TRACK", "1")

try:
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.platforms import current_platform
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM
except ModuleNotFoundError as error:
    if error.name != "vllm":
        raise
    raise ModuleNotFoundError("rollout.engine=vllm needs vLLM: pip install 'gemmsmith[vllm]'", name="vllm") from error

T = TypeVar("T")


class VllmEngine(Engine):
    """vLLM's core has a process of its own, and a thread of ours runs the event loop that talks to it."""

    def __init__(self, base: str, policy: PolicyConfig, config: RolloutConfig, *, device: str) -> None:
        self._on_gpu = device == "cuda"
        if self._on_gpu == current_platform.is_cpu():
            raise ValueError(f"this build of vLLM cannot run on {device}: install another, or use engine=transformers")
        _check_names(config.engine_options)
        arguments = engine_arguments(base, policy, config, device)
        os.environ.update(engine_environment(config, device))
        self._chooser = Chooser(self._scores)
        self._names = map(str, itertools.count())
        self._salt = next(self._names)
        """Keys the prefix cache, so that what older weights computed serves no new request."""
        self._adapter: Any = None
        self._asleep = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="engine", daemon=True).start()
        self._llm = self._run(_start(arguments))
        self._merging = merges_adapter(policy, config)
        if self._merging:
            self._run(self._llm.collective_rpc("keep_base"))

    def submit(self, requests: Sequence[Request]) -> list[Future[Completion]]:
        self.wake()
        return [asyncio.run_coroutine_threadsafe(self._complete(request), self._loop) for request in requests]

    def load(self, files: WeightFiles, version: int) -> None:
        self.wake()
        (self._load_adapter if ADAPTER_CONFIG in files else self._load_model)(files)
        self._salt, self._chooser, self.version = next(self._names), Chooser(self._scores), version

    def synchronize(self) -> None:
        if self._on_gpu:  # The scheduler runs a step ahead of the answers.
            self._run(self._llm.collective_rpc("await_device"))

    def sleep(self) -> None:
        if self._on_gpu and not self._asleep:
            self._run(self._llm.sleep(level=1))  # Level 2 would drop the weights that an adapter sits on.
            self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._run(self._llm.wake_up())
            self._asleep = False

    def close(self) -> None:
        self._run(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _shut_down(self) -> None:
        self._llm.shutdown(timeout=1)  # The core has nothing to save.
        for task in (tasks := [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _load_adapter(self, files: WeightFiles) -> None:
        """Into the weights or the one slot, between two steps, so answers under way go on with it."""
        with staged(files, [ADAPTER_CONFIG, *tensor_files(files)]) as folder:
            if self._merging:
                self._run(self._llm.collective_rpc("merge_adapter", args=(str(folder),)))
                return
            self._run(self._llm.add_lora(LoRARequest("policy", 1, str(folder), load_inplace=True)))
        self._adapter = LoRARequest("policy", 1, str(folder))  # Nothing evicts it, so it is never read again.

    def _load_model(self, files: WeightFiles) -> None:
        """A file at a time. Answers under way wait, and keep their caches."""
        names = tensor_files(files)
        self._run(self._llm.pause_generation(mode="keep", clear_cache=False))
        self._run(self._llm.collective_rpc("begin_weights"))
        for name in names:
            with staged(files, [name]) as folder:
                self._run(self._llm.collective_rpc("receive_weights", args=(str(folder / name),)))
        self._run(self._llm.collective_rpc("end_weights"))
        self._run(self._llm.resume_generation())

    async def _complete(self, request: Request) -> Completion:
        version = self.version
        if request.grammar:
            return Completion.of(request, *await self._chooser.answer(request), version)
        output = await self._generate(
            request.prompt_ids,
            seed=request.seed,
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            stop_token_ids=list(request.stop_ids),
            logprobs=0,
        )
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        return Completion.of(request, output.token_ids, logprobs, version)

    async def _scores(self, text: Tokens, choices: Tokens) -> list[float]:
        output = await self._generate(text, max_tokens=1, allowed_token_ids=list(choices), logprobs=len(choices))
        return [output.logprobs[0][token].logprob for token in choices]

    async def _generate(self, token_ids: Tokens, **settings: Any) -> Any:
        prompt = {"type": "token", "prompt_token_ids": list(token_ids), "cache_salt": self._salt}
        parameters = SamplingParams(
            ignore_eos=True,  # Only the request's own stop tokens end it.
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
            **settings,
        )
        results = self._llm.generate(prompt, parameters, next(self._names), lora_request=self._adapter)
        return [result async for result in results][-1].outputs[0]


async def _start(arguments: dict[str, Any]) -> Any:
    try:
        return AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
    except RuntimeError as error:  # The cause was raised, and printed, in the core's process.
        raise ValueError("vLLM did not start: the replica's log, or the output above, has its reason") from error


def _check_names(options: dict[str, Any]) -> None:
    known = [field.name for field in fields(AsyncEngineArgs)]
    for name in options.keys() - known:
        hint = "".join(f": did you mean {close}?" for close in difflib.get_close_matches(name, known, n=1))
        raise ValueError(f"rollout.engine_options has {name}, which this vLLM does not take{hint}")
