"""The real server and the real asyncio client, on a clock, a network and a storage that a seed decides.

Only sockets and disks are stood in for. `python -m tests.proof.simulator 0:10000` runs many seeds.
"""
