"""What each of a link's MPI tags is for, counted from its first. An engine takes the first few."""

from mpicoll._engine._native import ENGINE_TAGS

READY = ENGINE_TAGS  # the first of another engine's, among the members of a group to be
CONTROL, CREATE, ELECTION, CONFIRMATION, TRANSFER, FIRST_PAYLOAD = range(2 * READY, 2 * READY + 6)

# Meetings, packets, records and votes. To read a long message would need its sender's help.
OF_SHORT_MESSAGES = (0, 2, READY, CONTROL, ELECTION, CONFIRMATION)
