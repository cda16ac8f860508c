"""The guarantees, checked whenever a member learns anything, and those of the core's state after every step."""

from collections import defaultdict

from tests.support.invariants import check_invariants

SIZES = (2, 4)


class Witness:
    """Sees all that the members of one job do and are told."""

    def __init__(self):
        self.seats = defaultdict(dict)  # by generation: names by rank
        self.sizes = {}
        self.arrivals = defaultdict(set)  # by generation and round: ranks
        self.endings = {}
        self.harmed = set()  # names of members that may rightly be taken for dead
        self.has_finished = False

    def seated(self, group, last):
        number, rank = group.generation, group.rank
        assert SIZES[0] <= group.size <= SIZES[1], "a generation's size is outside its terms"
        assert self.sizes.setdefault(number, group.size) == group.size, "a generation's number was used twice"
        assert 0 <= rank < group.size, "a rank is outside its generation"
        assert self.seats[number].setdefault(rank, group.name) == group.name, "two members have one rank"
        if last is not None:
            assert number > last.generation, "generations went backwards"
            if (last.generation + 1, last.size) == (number, group.size) and not self.harmed:
                assert rank == last.rank, "a survivor lost its rank"

    def arrives(self, group, round_):
        self.arrivals[group.generation, round_].add(group.rank)

    def released(self, group, round_):
        assert len(self.arrivals[group.generation, round_]) == group.size, "a barrier was released early"

    def timed_out(self, group, round_, error):
        assert group.rank not in error.missing, "a waiter was told that it is missing itself"
        absent = set(range(group.size)) - self.arrivals[group.generation, round_]
        assert absent <= set(error.missing) or "failure" in str(error), "a timeout left out an absent rank"

    def failed(self, error):
        self._ended(error.generation, str(error))
        if error.kind == "died":
            assert error.member in self.harmed, f"a healthy member was evicted: {error}"

    def finished(self, group):
        self.released(group, "exit")
        self._ended(group.generation, "finished")
        self.has_finished = True

    def _ended(self, generation, how):
        assert self.endings.setdefault(generation, how) == how, "members disagree on how a generation ended"


def check_core(core):
    check_invariants(core)
    for job in core.jobs.by_name.values():
        generation = job.membership.generation
        if generation is not None and generation.live:
            assert generation.number == job.last_generation, "an old generation is live"
