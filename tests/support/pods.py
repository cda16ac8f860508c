"""`rdzv sidecar` and its wrapper, as the two containers of a pod."""

import json
import os
import shutil

from tests.support.processes import BIN
from tests.support.programs import need
from tests.support.waiting import wait_until

WRAPPER_NEEDS = ("mv", "rm", "sleep", "tail", "tee")
UNTIL_FINISH = """
    echo "generation $RDZV_GENERATION: rank $RANK of $WORLD_SIZE, pid $$"
    until [ -e finish ]; do
        if [ -e "fail-$RDZV_GENERATION-$RANK" ]; then echo "ValueError: bad batch" >&2; exit 7; fi
        sleep 0.02
    done
"""


class Pod:
    def __init__(self, processes, index, *options, env=None):
        self._processes, self.volume = processes, processes.folder / f"volume {index}"
        self._options = ("--job", "job", "--name", f"pod-{index}", "--dir", self.volume, "--http-port", 0)
        self._options += ("--max-restarts=3", *options)
        self._env = {"JOB_COMPLETION_INDEX": index, "NODE_NAME": f"node{9 - index}"} | (env or {})
        self.start_sidecar()

    def start_sidecar(self):
        self.sidecar = self._processes.start(BIN / "rdzv", "sidecar", *self._options, env=self._env)

    @property
    def url(self):
        return self.sidecar.expect(r"listening on (\S+)\n", "stderr")[1]

    def start_main(self, command=UNTIL_FINISH, shell=("dash",), programs=("setsid", *WRAPPER_NEEDS), **env):
        """In an image that has only `programs`, and none of the sidecar's variables."""
        need(shell[0], *programs)
        assert self.url
        (image := self._processes.folder / "-".join(programs)).mkdir(exist_ok=True)
        for program in {*programs} - {*os.listdir(image)}:
            (image / program).symlink_to(shutil.which(program))
        variables = [f"{name}={value}" for name, value in {"PATH": image, **env}.items()]
        command = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        wrapper = [shutil.which(shell[0]), *shell[1:], self.volume / "run"]
        self.main = self._processes.start("env", "-i", *variables, *wrapper, *command)
        return self.main

    def ranks(self):
        wait_until((self.volume / "ranks.json").exists)
        return json.loads((self.volume / "ranks.json").read_text())

    def says(self, pattern):
        return self.sidecar.expect(pattern, "stderr")
