from txl_export.machine.cuda import *  # noqa: F403
