"""The election, on a simulated network that delays, partitions and kills at random."""

import random
from collections import defaultdict, deque

import pytest

from mpicoll._faults.election import Election, View


class Network:
    def __init__(self, size, chance):
        self.chance = chance
        self.milestones = [chance.randrange(3) for _ in range(size)]
        self.ranks = [Election(r, size, View(milestone=m)) for r, m in enumerate(self.milestones)]
        self.wires = defaultdict(deque)
        self.dead = set()

    @property
    def alive(self):
        return [election for election in self.ranks if election.rank not in self.dead]

    def speak(self, election, dies=False):
        for view, peers in election.announcements():
            for peer in peers:
                if not dies or self.chance.random() < 0.5:
                    self.wires[election.rank, peer].append(view)
        if dies:
            self.dead.add(election.rank)

    def hear(self, election, peer):
        if wire := self.wires[peer, election.rank]:
            election.hear(peer, wire.popleft())

    def mourn(self, election, peers):
        for peer in self.dead & set(peers):
            while self.wires[peer, election.rank]:
                self.hear(election, peer)
            election.learn(View.mourning([peer]))

    def settle(self, sides):
        """Delivers everything within each side, and lets ranks give up on the other sides."""
        for turn in range(12):
            for side in sides:
                for election in (e for e in self.alive if e.rank in side):
                    self.mourn(election, side)
                    for peer in side:
                        while self.wires[peer, election.rank]:
                            self.hear(election, peer)
                    if turn > 3:
                        election.suspect(set(election.awaited) - set(side))
                    self.speak(election)

    def going_on(self):
        return {e.rank: e.view for e in self.alive if e.view.is_decided and e.rank in e.members}


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_whoever_dies_and_whenever_the_living_decide_alike(size):
    for seed in range(300):
        chance = random.Random(seed)
        network = Network(size, chance)
        for _ in range(chance.randrange(40 * size)):
            election, peer = chance.choice(network.alive), chance.randrange(size)
            network.hear(election, peer)
            if chance.random() < 0.2:
                network.mourn(election, [peer])
            network.speak(election, dies=len(network.alive) > 1 and chance.random() < 0.03)
        network.settle([range(size)])
        decided = network.going_on()
        assert decided.keys() == {election.rank for election in network.alive}, seed
        (view,) = set(decided.values())
        assert view.milestone >= max(network.milestones[rank] for rank in decided), seed


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_of_two_halves_exactly_one_goes_on(size):
    for cut in range(1, 2 ** (size - 1)):
        sides = [[r for r in range(size) if (cut >> r) & 1 == bit] for bit in (0, 1)]
        network = Network(size, random.Random(cut))
        network.settle(sides)
        winners = max(sides, key=lambda side: (len(side), 0 in side))
        assert list(network.going_on()) == winners
        network.settle([range(size)])
        assert all(e.view.is_decided and e.members == winners for e in network.ranks)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_false_suspicions_never_split_the_group(size):
    groups_formed = 0
    for seed in range(1500):
        chance = random.Random(seed)
        network = Network(size, chance)
        for _ in range(60 * size):
            election = chance.choice(network.alive)
            network.hear(election, chance.randrange(size))
            if chance.random() < 0.03 and election.awaited:
                election.suspect([chance.choice(election.awaited)])
            network.speak(election)
        decided = network.going_on()
        # Only ranks that have decided alike can confirm their group: one set at most may do so.
        able = [
            view
            for view in set(decided.values())
            if Election(0, size, view).suspect(r for r in range(size) if decided.get(r) != view)
        ]
        assert len(able) <= 1, seed
        memberships = [set(range(size)) - view.out for view in decided.values()]
        assert all(a & b for a in memberships for b in memberships), seed
        groups_formed += len(able)
    assert groups_formed > 1000
