"""What this machine is: its cores, its CPU, its GPUs, and what works on it."""
