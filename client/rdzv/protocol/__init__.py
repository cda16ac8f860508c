"""Messages and framing, free of I/O and shared by client and server.

docs/protocol.md has what any client needs. The rest is for rdzv's own agents and relays, and is described here.

Events
------
- inspect([generation, serial, purpose, still_seconds]): An agent should send `report`.
- notice([generation, text]): For an agent to show: a hang was found or has cleared, or a restart began far behind.
- stopping([generation, text]): This agent's workers have agreed on a step.
- peers([generation, secret, server_seat, first, neighbours, correction, run]): For an agent's link. `first` is rank 0,
  and each peer is `[rank, host, address, peer_port]`. `correction` gives an agent whose token has an expiry the same
  key as the others. `run` is the Unix time at which the launch began.
- rivals([waiting, away, silent]): For rank 0's agent: how many agents without a seat are connected, how many are not,
  and how many of those fell silent.
- memory(a list): An agent keeps the latest, for `reclaim` or `remind`.
- unseated([generation, is_succeeded]): The seat is lost. `is_succeeded` is false if the job has had no member since.
- closed(an error): The job has closed, so a `join` would get this.
- logs([serial, query]): An agent should send `lines`. `query` has the arguments of `logs`.
- event([event, key, generation, text, detail, host]): This agent should run `--on-event`.
- deputy(bool): Whether this agent tells of the loss of the server.
- warning(text): Another agent's `warn`.

Seats
-----
- reclaim(min_size, max_size, multiple_of, last_call, rejoin_timeout, max_restarts, agree_on, name, host, address, port,
  rank, slots, role, topology, is_agent, peer_port, generation, seat, size, restarts, failed_rank, fault, server_seat,
  is_stopping, has_finished, was_cut_off, memory, policy, launch): nil once the generation exists again, or
  `GroupFailed` if the job has gone on without this member.
- quit(reason): nil. The agent gives up its seat, and the job closes if it was the last.
- remind(is_spare, memory): nil, or `JobClosed`. A spare is answered once the members are back or given up.
- warn(generation, text): nil. The other agents get a generation's first.

`launch` is nil, but for an agent's first join it is `[agent, launch_id, command, is_spare, age, is_id_given]`. `agent`
is a text that stays the same when the command is run again on that host. `launch_id` is the scheduler's id or nil,
`command` is a checksum of the workers' command, and `age` says how long the agent has been trying to join.
`is_id_given` says that the user chose the id.

An agent that gets `StateLost` opens a new session, and first sends `reclaim` to form its generation again. `seat` is
its rank in that generation. `fault` and `failed_rank` are the first cause if that was announced, and else nil and -1.
`is_stopping` says that the event `stopping` has come, `has_finished` that a `close` is waiting otherwise, and
`was_cut_off` that the lost server may have gone on without this agent. The last two arguments are those of its first
`join`. An agent with no seat sends `remind`, and then joins.

Relays
------
- tcpstore(generation, command, keys, values, number): The bytes to send to a TCPStore client.

A relay uses `tcpstore`. Its keys are `bin`, and `number` is 0 if the command takes none. `command` is `set`,
`compare_set`, `get`, `add`, `check`, `wait`, `num_keys`, `delete_key`, `append`, `multi_get`, `multi_set`, `ping` (with
the nonce as its value), `queue_push`, `queue_pop`, `queue_len` or `list_keys`. Send a barrier as `count` followed by
`await_count`, so that a retry cannot count twice. `watch` waits for one key without taking a queue item's wake-up from
another waiter. A session need not be a member to send `tcpstore` for a generation.

The command `fetch` is a `wait` that also reads. It has no `keys`, and one value that holds them as TCPStore's blobs,
one after another. Its result starts with the seconds that it waited at the server, as a little-endian 64-bit float. Two
bytes follow: the first is 1 if each key then had a value, and the second is 1 if an item in a queue ended the wait, so
that only one worker may be told. For its other workers, the relay sends `fetch` again with a `number` of 1, which
ignores the items that have ended other waits. If each key had a value, the reply to a `multi_get` comes last, unless it
is over 60 KiB.

Hangs
-----
Agents send these operations. The reply has `pong` in place of `ok`, and the server does not persist them.

- progress(generation, warning, timeout, moves, still_seconds, is_waiting, first_rank, samples, shares, works,
  idle_seconds, steps): nil
- report(generation, serial, report): nil

Send `progress` in place of each `ping`, and at least every third of `warning` and of `timeout`. `moves` rises whenever
a worker begins an operation or a wait or takes a step, and `still_seconds` is the time since that last happened.
`shares` is a `bin` with one byte for each worker from `first_rank` on: the percentage of `samples` in which the worker
waited, or 255. `works` and `idle_seconds` say the same of work, which must rise if you cannot tell. `steps` is nil or
`[source, first, last, first_at, last_at, seconds]`, with the times as ages in seconds. `source` is `given`, `cyclic`,
`optimizer` or `counted`. Steps still count after the generation has ended, until the next one starts.

Send `report` in answer to the event `inspect`. It is a `bin` of at most 1 MiB that holds `[workers, stacks,
has_timed_out, may_miss_moves, stacks_left_out]` in msgpack, with the fields in `rdzv/protocol/reports.py`. The event's
`purpose` is `stacks`, `hang` or `failure`. For `hang`, if your workers have moved within `still_seconds`, send
`progress` and an empty report. For `failure`, report the wait that your failed workers were in.

Output and events
-----------------
These are for agents.

- describe(script, owner, folder, logs): nil
- lines(serial, lines, note): nil. Each line is `[generation, text, ranks, age]`.
- subscribe(runs_server, had): nil. Send it on each connection and after each `event`, with the keys of those that have
  come.

Recovery
--------
- host_check(host, problem): Whether the job is running or in a backoff, or `JobClosed`. With a `problem`, the session
  gives up its seat, and is shown as unfit until it sends nil, joins or ends.
- give_up(generation, fault, exit_code): The same as for a final `abort`. The job's outcome includes the code.
- plan_stop(generation, kind, reason): Whether the workers are asked to agree on a step. If not, the generation ends
  now. `kind` is `left` or `resize`.
- await_signal(generation): `GroupFailed`, once all workers have stopped or sent this. It is for a program that does not
  stop by itself.

Snapshots
---------
These are for agents. `rdzv/protocol/snapshots.py` has the fields of each record.

- offer(generation, run, floor, held, reached, layouts, checkpoint_step): A `Choice`, once all members have offered. A
  spare gives no layouts, and gets `[run, floor]` once older snapshots are of no use.
- snapshot(generation, previous, first_call, last_call, step, interval, partner, is_copied, is_for_stop, trouble): A
  `Verdict` and the partner, once all members have reported.
- outdate(generation, call, refusal): nil. No snapshot from before that call is restored.

MPI
---
- pmi(generation, rank, turn, line): The bytes to send to the MPI process.

Any session of the job may send `pmi`. `line` is one PMI-1 request from the worker with that `rank`, as a `bin` without
its newline. An empty line means that the worker has exited with 0. `turn` counts the worker's lines, so that a retried
barrier counts once.

The server answers `init`, `get_maxes`, `get_appnum`, `get_universe_size`, `get_my_kvsname`, `put`, `get`, `barrier_in`
and `finalize`. Of these, `init` and `barrier_in` wait for all workers. Requests to the name service get PMI's error.
`abort` and any other request fail the generation.
"""
