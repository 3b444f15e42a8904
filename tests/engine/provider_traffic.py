"""What each operation moves between host and device. It runs in a child, so it imports no torch."""

import numpy as np

from tests.engine.stand_in_cudart import traffic
from txl_export.bundle import Bundle
from txl_export.streams.registry import open_backend


def costs(folder):
    pool = open_backend(Bundle(folder), "onnxruntime-cuda", threads=1).pool
    a, b, c = (pool.take() for _ in range(3))
    ids, lengths = np.zeros((2, 3), np.int64), np.array([3, 3])
    prediction = pool.step([a, b], ids, lengths, ids)
    prediction.nll()  # opens the cluster's session, which uploads its weights
    operations = {
        "a steady step": lambda: pool.step([b, a], ids, lengths),
        "a change of batch": lambda: pool.step([c, pool.fork(a)], ids, lengths),
        "losses": prediction.nll,
        "a next token": lambda: prediction.next_token(1),
    }
    found = {}
    for name, operation in operations.items():
        before = traffic()
        operation()
        found[name] = np.subtract(traffic(), before).tolist()
    return found
