"""Stream a download, and release its transaction or file however the response ends."""

from collections.abc import Generator
from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

from anyio import CancelScope, to_thread
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

_CHUNK_BYTES = 1024**2


class DownloadResponse(StreamingResponse):
    """Starlette leaves a generator suspended when the client disconnects; this closes it."""

    def __init__(self, chunks: Generator[str | bytes], media_type: str, filename: str) -> None:
        self._chunks = chunks
        # Read before the headers are sent, so that a missing job or file is still a 404.
        first_chunk = next(chunks, b"")
        headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
        super().__init__(chain([first_chunk], chunks), media_type=media_type, headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            with CancelScope(shield=True):
                await to_thread.run_sync(self._chunks.close)


def spool_chunks(chunks: Generator[str | bytes], directory: Path) -> Generator[bytes]:
    """Exhaust `chunks` into a file first, so that a slow client holds no transaction open."""
    with TemporaryFile(dir=directory) as file:
        with closing(chunks):
            file.writelines(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
