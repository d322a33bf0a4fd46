"""Goodbyes and the farewell on a simulated network, at sizes that no job here can have."""

import math
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import pytest

from mpicoll._faults.cause import Cause
from mpicoll._faults.control import Control, Leftovers
from mpicoll._faults.members import Roster, neighbours

PACKET = None


class Network:
    """Delivers in any order, but keeps that of each pair. Packets go apart from records."""

    def __init__(self, size, seed):
        self.chance, self.size = random.Random(seed), size
        self.wires, self.busy = defaultdict(deque), []
        self.messages, self.freed = Counter(), {}
        self.inboxes, self.packets = defaultdict(list), defaultdict(lambda: [0, 0])
        self.controls = [self._control(rank) for rank in range(size)]

    def _control(self, rank):
        def read_into(inbox):
            inbox += self.inboxes.pop(rank, [])

        engine = SimpleNamespace(rank=rank, size=self.size, completed=5, is_halted=False)
        engine.send = lambda peer, data: self.send(rank, peer, data)
        engine.packets = lambda _: self.packets[rank]
        engine.read_into, engine.ledger, engine.unreached = read_into, list, set
        engine.become_wary = engine.unreceived = tuple
        return Control(engine, Roster(rank, (), {}, ()), SimpleNamespace(group="world"))

    def send(self, rank, peer, data):
        self.wires[rank, peer, data is PACKET].append(data)
        self.busy.append((rank, peer, data is PACKET))
        self.messages.update([rank, peer])
        self.packets[rank][0] += data is PACKET

    def deliver(self, most=math.inf):
        while self.busy and (most := most - 1) >= 0:
            index = self.chance.randrange(len(self.busy))
            self.busy[index], self.busy[-1] = self.busy[-1], self.busy[index]
            rank, peer, is_packet = wire = self.busy.pop()
            data = self.wires[wire].popleft()
            assert self.freed.get(peer, Leftovers(True, True)).records, "it came too late"
            if is_packet:
                self.packets[peer][1] += 1
            else:
                self.inboxes[peer].append((rank, data))
            self.poll(peer)

    def poll(self, rank):
        if rank not in self.freed:
            self.controls[rank].poll()
            if (leftovers := self.controls[rank].leftovers()) is not None:
                self.freed[rank] = leftovers

    def leave(self, rank, cause=None):
        self.controls[rank].engine.is_halted = True
        self.controls[rank].say_goodbye(cause, "closed the group", will_answer=True)
        self.poll(rank)


@pytest.mark.parametrize(("size", "runs"), [(9, 200), (32, 20), (512, 1)])
def test_all_free_the_group_with_nothing_on_its_way_at_a_logarithmic_cost(size, runs):
    for seed in range(runs):
        network = Network(size, seed)
        chance = network.chance
        for rank in chance.sample(range(size), size):
            assert not network.freed
            if chance.random() < 0.2:
                network.controls[rank].inquire([chance.randrange(size)], of_witnesses=True)
                network.send(rank, chance.choice([r for r in range(size) if r != rank]), PACKET)
            network.leave(rank)
            if len([c for c in network.controls if c.news.own]) < size:
                network.deliver(chance.choice([0, 3, 1000]))
        network.deliver()
        assert list(network.freed.values()) == [Leftovers(False, False)] * size
        assert max(network.messages.values()) < 40 + 16 * math.log2(size)


def test_the_earliest_goodbye_reaches_every_rank():
    network = Network(200, 1)
    network.leave(17)
    network.deliver()
    network.controls[90].engine.completed = 4
    network.leave(90)
    network.deliver()
    assert all(90 in control.goodbyes for control in network.controls if control.rank != 90)


def test_a_later_one_reaches_those_who_ask_before_or_after():
    network = Network(64, 1)
    assert not {0, 1} & set(neighbours(22, 64))
    network.leave(5)
    network.controls[0].inquire([22])
    network.deliver()
    network.leave(22)
    network.deliver()
    assert 22 in network.controls[0].goodbyes and 22 not in network.controls[1].goodbyes
    network.freed[22] = Leftovers(True, True)  # so that it answers nothing
    network.controls[1].inquire([22], of_witnesses=True)
    network.deliver()
    assert 22 in network.controls[1].goodbyes


@pytest.mark.parametrize("has_failed", [True, False])
def test_once_one_rank_tells_everyone_all_do(has_failed):
    for seed in range(40):
        network = Network(14, seed)
        order = network.chance.sample(range(14), 14)
        loud = network.chance.choice(order)
        for rank in order:
            network.leave(rank, Cause.death_of([3]) if has_failed and rank == loud else None)
            network.deliver(network.chance.choice([0, 20, 1000]))
            if rank == loud:
                network.controls[rank].speak_up()
                network.poll(rank)
        network.deliver()
        assert len(network.freed) == 14 and len(set(network.freed.values())) == 1
        if has_failed:
            assert all(c.news.is_loud and not c.present for c in network.controls)
