from txl_export.kernels.geometry import *  # noqa: F403
