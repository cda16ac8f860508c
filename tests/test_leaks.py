"""The check that every test gets for what it leaves behind."""

import subprocess
import threading

import rdzv
from tests.support import leaks


def test_a_thread_a_client_and_a_process_are_each_found_until_they_end(server):
    before, is_over = leaks.alive(), threading.Event()
    threading.Thread(target=is_over.wait, name="forgotten").start()
    (store := rdzv.Store("job")).set("key", "value")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        client, process, *threads = leaks.left_since(before, patience=0)
    is_over.set()
    store.close()
    assert (client, threads) == (
        f"a client of job 'job' at {server.endpoint}",
        ["the thread forgotten", "the thread rdzv"],
    )
    assert "name='cat'" in process
    assert leaks.left_since(before) == []
