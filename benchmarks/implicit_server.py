"""implicit's ALS behind FastAPI and uvicorn, without security or metrics middleware.

python benchmarks/implicit_server.py DIRECTORY --port 0
"""

import json
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Response
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix, load_npz

directory, app = Path(sys.argv[1]), FastAPI()
model = AlternatingLeastSquares.load(directory / "als.npz")
model.num_threads = 1
# Rows are sliced in advance, because slicing takes longer than a recommendation.
rows = list(csr_matrix(load_npz(directory / "train.npz")))


@app.get("/recommend")
async def recommend_items(user: int, k: int = 10):
    items, scores = model.recommend(user, rows[user], k)
    body = json.dumps({"items": items.tolist(), "scores": scores.tolist()})
    return Response(body, media_type="application/json")


uvicorn.run(app, port=int(sys.argv[-1]), access_log=False, proxy_headers=False, server_header=False)
