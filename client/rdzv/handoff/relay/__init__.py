"""A relay: a port on loopback for PyTorch's own `TCPStore` client, whose commands go to the server over a session.

`core/compat/tcpstore.py` answers each of a stock client's commands with the very bytes to write. The server's port
calls it directly. A relay wraps each command in the native operation `tcpstore` and sends it over its agent's session,
which gives it exactly-once retries. `agent/bridges/relay.py` keeps the address keys of each default process group
apart.

`handoff/relay/merging.py` lets workers share a request. A worker may join a wait that is already at the server, but the
reply might have been on its way by then. So the reply says how long the server held the wait. The relay adds that to
the time at which it sent the request, which gives a moment before which the reply cannot have been made. Workers that
joined before that moment get the reply, and the others share the next request. The two clocks need not agree.

The torchrun backend runs an agent's session on a thread. It gives torchrun a store that turns torchrun's own exit
barrier into rdzv's, and that lets rank assignment finish when the generation fails under it, since torchrun would
otherwise exit. Both rest on the names of torchrun's keys, which `agent/torchrun/agent_store.py` lists.
"""
