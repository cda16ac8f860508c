"""What goes wrong. Each fault is a coroutine that ends once it is mended."""

import asyncio


async def server_crash(run, random):
    address = run.some_server()
    run.servers[address].machine.kill()
    await asyncio.sleep(random.choice([0, 0.5, 8]))
    run.start_server(address)


async def power_cut(run, random):
    """The hosts answer nothing, not even with a refusal, and come back one by one."""
    for server in run.servers.values():
        server.machine.kill(silently=True)
        run.world.network.cut_off.add(server.machine)
    for address in random.sample(run.addresses, len(run.addresses)):
        await asyncio.sleep(random.uniform(1, 70))
        run.start_server(address)


async def server_pause(run, random):
    seconds = random.choice([0.5, 5, 8, 25])
    run.servers[run.some_server()].machine.paused_until = run.world.now + seconds
    await asyncio.sleep(seconds)


async def server_cut_off_from_storage(run, random):
    seconds = random.choice([1, 6])
    run.servers[run.some_server()].storage.cut_off_until = run.world.now + seconds
    await asyncio.sleep(seconds)


async def slow_storage(run, random):
    seconds = random.choice([0.5, 2, 14])
    run.medium.slow_until = run.world.now + seconds
    await asyncio.sleep(seconds)


async def full_storage(run, random):
    run.medium.full_until = run.world.now + 2
    await asyncio.sleep(2)


async def connection_reset(run, random):
    for machine in random.sample(run.clients(), 3):
        for end in machine.ends[-1:]:
            end.reset()


async def late_connection(run, random):
    """It is given up, and arrives after the one that replaced it."""
    machine = run.harm(random.choice(run.clients()))
    run.world.network.holds[machine] = random.choice([6, 9])
    for end in machine.ends[-1:]:
        end.reset()


async def client_cut_off(run, random):
    machine = run.harm(random.choice(run.clients()))
    run.world.network.cut_off.add(machine)
    for end in machine.ends:
        end.deaf = True
        end.peer.deaf = random.random() < 0.5  # else only the replies are lost
    await asyncio.sleep(random.choice([1, 20]))
    run.world.network.cut_off.discard(machine)


async def client_pause(run, random):
    machine, seconds = random.choice(run.clients()), random.choice([2, 20])
    run.harm(machine).paused_until = run.world.now + seconds


async def member_death(run, random):
    machine = run.harm(random.choice([each for each in run.members if each.alive]))
    machine.kill(silently=random.random() < 0.3)
    await asyncio.sleep(random.choice([0, 3]))
    run.start_member()


OF_THE_SERVICE = [
    server_crash,
    server_crash,
    power_cut,
    server_pause,
    server_cut_off_from_storage,
    slow_storage,
    full_storage,
]
OF_CLIENTS = [connection_reset, connection_reset, late_connection, client_cut_off, client_pause, member_death]
