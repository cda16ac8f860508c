"""Agents of the simulated world, each on a host of its own, which rejoin after every failure."""

from rdzv.protocol.messages import Policy
from tests.support.watched import look

BENCHING = Policy(bench_hosts=True)


class Fleet:
    def __init__(self, world, hosts, size, policy=BENCHING, **options):
        self.world, self.agents = world, {}
        self._options = {"size": size, "policy": policy, "slots": 2, "last_call": 1} | options
        for host in hosts:
            self.add(host)
        world.advance(1)

    def add(self, host, **options):
        name = f"{host}-{len(self.world.peers)}"
        self.agents[host] = self.world.applicant(name, host=host, **self._options | options)
        return self.agents[host]

    @property
    def seated(self):
        """The hosts of the live generation by rank, as one string."""
        return "".join(each["host"] for each in look(self.world, "members")["items"] if each["state"] == "running")

    @property
    def standing(self):
        return {each["host"]: each["state"] for each in look(self.world)["standing"]}

    def fail(self, host, kind="raised", reason="bad", symptom=None, signature=""):
        """Returns who has a seat once the cause is announced."""
        self.agents[host].abort(kind, reason, symptom=symptom, signature=signature)
        self.world.advance(bool(signature))
        return self.rejoin()

    def rejoin(self):
        self.world.advance(0.2)
        for agent in [agent for agent in self.agents.values() if agent.joining.done and agent.connection]:
            agent.rejoin()
        return self.seated

    def operator(self, operation, *arguments):
        request = (session := self.world.peer()).send(operation, *arguments)
        session.bye()
        return request.result
