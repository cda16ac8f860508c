"""The client without its I/O. The blocking and the asyncio front end both drive what is here.

`session/` holds all decisions and no I/O. The asyncio link drives it with one task and one timer. The blocking link
drives it from one daemon thread, to which callers post their calls: Ctrl-C and signal handlers run in the caller's
thread, so they can never catch the session half changed. Look-ups run on daemon threads, afresh for each attempt, and a
literal address skips them.

TLS runs on memory buffers inside the session, and the same way under the server's connections, so neither front end
knows of it.
"""
