from txl_export.machine.tensorrt import *  # noqa: F403
