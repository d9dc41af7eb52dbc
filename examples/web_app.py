"""A page to drop a photo on, served to this machine alone.

pip install fastapi uvicorn
embedx index catalog.db photos/
python web_app.py catalog.db      # then open http://127.0.0.1:8000
"""

from __future__ import annotations

import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, Response

import sdk

MAX_BYTES = 20_000_000


def make_app(retriever: sdk.Retriever) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # Blocks DNS rebinding: a web site could point its name at 127.0.0.1 and read the catalogue.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    def shown(hit: sdk.Hit) -> dict[str, Any]:
        jpeg = io.BytesIO()
        try:
            retriever.thumbnail(hit.id, 200).save(jpeg, "JPEG")
        except sdk.ImageError:
            jpeg.truncate(0)  # its file has moved; the hit still stands
        return {
            "name": Path(hit.id).name if hit.id == hit.path else hit.id,
            "outline": hit.outline,
            "metadata": hit.metadata,
            "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
        }

    def answer(photo: bytearray) -> Response:
        """Every product in the photo or, if none is verified, the most similar ones."""
        hits = retriever.find_all(photo) or retriever.search(photo, 4)
        # json.dumps escapes a file name that is not valid Unicode, which FastAPI would refuse.
        return Response(json.dumps([shown(hit) for hit in hits]), media_type="application/json")

    @app.get("/")
    def page() -> FileResponse:
        return FileResponse(Path(__file__).with_suffix(".html"))

    @app.post("/search")
    async def search(request: Request) -> Response:
        photo = bytearray()
        async for chunk in request.stream():
            photo += chunk
            if len(photo) > MAX_BYTES:
                raise HTTPException(413, f"the photo is over {MAX_BYTES:,} bytes; reduce it")
        try:
            # One Retriever serves all requests, each on a thread.
            return await run_in_threadpool(answer, photo)
        except sdk.ImageError as error:
            raise HTTPException(422, error.cause) from error

    return app


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        with sdk.Retriever(sys.argv[1], read_only=True) as opened:
            uvicorn.run(make_app(opened), host="127.0.0.1", port=8000)
    except sdk.Error as error:  # its message has the remedy
        sys.exit(str(error))
