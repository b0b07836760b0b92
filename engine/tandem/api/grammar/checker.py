"""Compiles each new grammar once, off the event loop, so that a bad or slow one never reaches a worker.

It needs no vocabulary, which would cost a router over 100 MB.
"""

import asyncio
import hashlib
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from tandem.api.errors import ApiError, overloaded
from tandem.api.grammar.output import Grammar

COMPILE_SECONDS = 5.0
THREADS = 4
MAX_WAITING = 1024
REMEMBERED = 4096


class GrammarChecker:
    def __init__(self, seconds: float = COMPILE_SECONDS) -> None:
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(THREADS, "grammar")
        self._free = asyncio.Semaphore(THREADS)
        self._waiting = 0
        self._problems: OrderedDict[bytes, asyncio.Task[str]] = OrderedDict()  # "" is none

    async def check(self, grammar: Grammar) -> None:
        key = hashlib.blake2b(grammar.text.encode(), digest_size=16).digest()
        if key not in self._problems:
            if self._waiting >= MAX_WAITING:
                raise overloaded(f"{MAX_WAITING} grammars are waiting to be compiled", 1)
            self._waiting += 1
            self._problems[key] = asyncio.create_task(self._problem(grammar.text))
            if len(self._problems) > REMEMBERED:
                self._problems.popitem(last=False)
        self._problems.move_to_end(key)
        if problem := await asyncio.shield(self._problems[key]):
            raise ApiError(
                f"`{grammar.param}` cannot be enforced: {problem}", grammar.param, code="invalid_grammar"
            )

    async def _problem(self, text: str) -> str:
        # The clock starts only once a thread is free. A thread cannot be stopped, so it stays taken until
        # llguidance's own limits end its work.
        await self._free.acquire()
        self._waiting -= 1
        compiling = asyncio.wrap_future(self._threads.submit(_compile, text))
        compiling.add_done_callback(lambda _: self._free.release())
        done, _ = await asyncio.wait([compiling], timeout=self._seconds)
        return compiling.result() if done else f"compiling it is over the limit of {self._seconds:g} s"


def _compile(text: str) -> str:
    from llguidance import LLMatcher

    try:
        problem = LLMatcher.validate_grammar(text)  # which releases the GIL
    except BaseException as error:  # a panic in Rust is no Exception
        problem = str(error)
    return " ".join(problem.partition("\n   ")[0].split())[:500]
