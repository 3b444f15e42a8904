"""Runs the graph that the builder would parse, on the CPU."""

import numpy as np

from txl_export.backends.ort.session import CPU, runtime


def cpu_session(bundle, graph):
    """A function from inputs by name to outputs by name."""
    options = runtime().SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(bundle.folder)
    )
    session = runtime().InferenceSession(graph, options, providers=[CPU])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def fresh_state(contract, batch):
    return {spec.name: np.zeros(spec.sized(batch), spec.dtype) for spec in contract.states}
