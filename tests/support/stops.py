"""Reads the ways on from a stop's message, as a user would copy them."""

import shlex


def ways_on(message):
    """The arguments of each command that the message offers, without `shardwright`."""
    lines = (line.strip() for line in message.splitlines() if line.startswith("    shardwright "))
    return [shlex.split(line)[1:] for line in lines]


def way_with(flag, message):
    """The arguments of the first offered command that holds this text."""
    return next(way for way in ways_on(message) if flag in " ".join(way))
