"""The agent's side of `--warm`. probe/site/_rdzv_standby.py is the other."""
