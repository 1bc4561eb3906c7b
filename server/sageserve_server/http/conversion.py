"""Chooses where JSON is converted, by its size, so that the event loop stays free for health checks and small calls."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sageserve_server.http import json_requests, json_responses

_MAX_INLINE_BYTES = 2**15  # under a millisecond
_MAX_THREAD_BYTES = 2**22  # the JSON parser holds the interpreter lock, for some tens of milliseconds at this size


class JsonConverter:
    def __init__(self, max_message_bytes: int) -> None:
        self._max_message_bytes = max_message_bytes
        self._run_in_executor = asyncio.get_running_loop().run_in_executor
        self._medium_executor = ThreadPoolExecutor(1, "json-medium")
        self._large_executor = ThreadPoolExecutor(1, "json-large")  # one at a time, which bounds their memory
        json_responses.compile_kernel()

    async def convert_request(self, type_name: str, chunks: list[bytes]) -> bytes:
        """Convert the body that `chunks` hold. They are joined off the event loop too, and the list is cleared."""

        def join_and_convert(convert: Callable[[str, bytes, int], bytes]) -> bytes:
            body = b"".join(chunks)
            chunks.clear()
            return convert(type_name, body, self._max_message_bytes)

        if (size := sum(map(len, chunks))) <= _MAX_INLINE_BYTES:
            return join_and_convert(json_requests.convert_request)
        if size <= _MAX_THREAD_BYTES:
            return await self._run_in_executor(self._medium_executor, join_and_convert, json_requests.convert_request)
        return await self._run_in_executor(
            self._large_executor, join_and_convert, json_requests.convert_request_in_subprocess
        )

    async def convert_response(self, type_name: str, raw: bytes) -> bytes:
        if len(raw) <= _MAX_INLINE_BYTES:
            return json_responses.convert_response(type_name, raw)
        executor = self._medium_executor if len(raw) <= _MAX_THREAD_BYTES else self._large_executor
        return await self._run_in_executor(executor, json_responses.convert_response, type_name, raw)

    def close(self) -> None:
        for executor in self._medium_executor, self._large_executor:
            executor.shutdown(wait=False, cancel_futures=True)
