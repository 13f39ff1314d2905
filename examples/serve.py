"""Serves a model over HTTP. It needs `pip install fastapi uvicorn`.

python examples/serve.py runs/mine 8000
curl --data-binary @photo.jpg http://127.0.0.1:8000/detect
"""

import sys
from typing import Any

import detection
import fastapi
import uvicorn
from fastapi.concurrency import run_in_threadpool


def make_app(model: detection.Detector) -> fastapi.FastAPI:
    app = fastapi.FastAPI()

    @app.post("/detect")
    async def detect(request: fastapi.Request, min_score: float | None = None) -> list[Any]:
        try:  # threads may share one model
            found = await run_in_threadpool(model.predict, await request.body(), min_score)
        except detection.InputError as error:
            raise fastapi.HTTPException(422, str(error)) from error
        return found.entries()

    return app


if __name__ == "__main__":
    uvicorn.run(make_app(detection.load(sys.argv[1])), host="127.0.0.1", port=int(sys.argv[2]))
