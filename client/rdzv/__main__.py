"""`python -m rdzv`: the command `rdzv`, under this very Python."""

import runpy

if __name__ == "__main__":
    runpy.run_module("rendezvous.cli.main", run_name="__main__")
