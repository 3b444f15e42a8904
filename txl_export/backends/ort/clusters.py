"""A session for each cluster of the softmax, opened when it is first needed."""

import threading
from typing import Any

from txl_export.backends.ort.session import open_session
from txl_export.bundle import Bundle, files
from txl_export.bundle.memory import Floats

_WORTH_WAKING_THREADS = 2**18  # weights in a cluster


class ClusterSessions:
    def __init__(self, bundle: Bundle, threads: int, providers: list[Any] | None = None) -> None:
        self._bundle, self._threads, self._providers = bundle, threads, providers
        self._sessions: dict[int, Any] = {}
        self._opening = threading.Lock()

    def __call__(self, index: int, hidden: Floats) -> Floats:
        return self.session(index).run(["log_probs"], {"hidden": hidden})[0]

    def session(self, index: int) -> Any:
        with self._opening:
            if index not in self._sessions:
                config, graph = (
                    self._bundle.contract.config,
                    self._bundle.path(files.cluster(index)),
                )
                weights = len(config.clusters[index]) * config.width_of(index)
                threads = self._threads if weights > _WORTH_WAKING_THREADS else 1
                self._sessions[index] = open_session(graph, threads, self._providers)
            return self._sessions[index]
