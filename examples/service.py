"""A web service that finds objects in an uploaded image.

pip install fastapi uvicorn
MODEL=model.onnx uvicorn --app-dir examples service:app
curl --data-binary @photo.jpg "http://127.0.0.1:8000/detect?conf=0.5&classes=dog,cat"
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, HTTPException, Request
from starlette.requests import ClientDisconnect

import detpost

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000  # a small file can hold a huge image
IMAGES_AT_ONCE = 4  # each is held in memory, decoded


@asynccontextmanager
async def lifespan(_app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    with detpost.Detector(os.environ["MODEL"], max_pixels=MAX_PIXELS) as detector:
        yield {"detector": detector, "limiter": CapacityLimiter(IMAGES_AT_ONCE)}


app = FastAPI(lifespan=lifespan)


async def read_upload(request: Request) -> bytearray:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "send the image file as the request's body, not in a form")
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BYTES:
                raise HTTPException(413, f"the file is larger than {MAX_BYTES // 2**20} MiB")
    except ClientDisconnect as error:
        raise HTTPException(400, "the upload was cut off") from error
    return content


@app.post("/detect")
async def detect(request: Request, conf: float | None = None, classes: str | None = None) -> dict[str, Any]:
    """Take an image file as the request's body, and return its size and boxes."""
    content = await read_upload(request)
    find = partial(request.state.detector, content, conf=conf, classes=classes)
    try:
        found: detpost.Detections = await to_thread.run_sync(find, limiter=request.state.limiter)
    except (detpost.ImageError, detpost.UsageError) as error:  # the client's fault; any other error is the server's
        raise HTTPException(400, str(error)) from error
    return found.to_dict()
