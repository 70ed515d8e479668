"""Writes Perfetto's packets. A message is a dict by field number, and a list is a field that repeats."""

import struct

BEGIN, END, INSTANT, COUNTER = 1, 2, 3, 4
CLEARED, NEEDS_STATE = 1, 2


class Fixed64(int):
    pass


def varint(value):
    value %= 1 << 64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if value is None:
        return b""
    if isinstance(value, list):
        return b"".join(field(number, item) for item in value)
    if isinstance(value, (float, Fixed64)):
        return varint(number << 3 | 1) + struct.pack("<d" if isinstance(value, float) else "<Q", value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    content = (
        message(value) if isinstance(value, dict) else value.encode() if isinstance(value, str) else value
    )
    return varint(number << 3 | 2) + varint(len(content)) + content


def message(fields):
    return b"".join(field(number, value) for number, value in fields.items())


def packet(fields):
    return field(1, fields)


def process(uuid, pid, name=None):
    return packet({10: 1, 60: {1: uuid, 3: {1: pid, 6: name}}})


def thread(uuid, pid, tid, name=None):
    return packet({10: 1, 60: {1: uuid, 4: {1: pid, 2: tid, 5: name}}})


def track(uuid, name, parent):
    return packet({10: 1, 60: {1: uuid, 2: name, 5: parent}})


def event(time, type, uuid, name=None, category=None, sequence=1, flow=None, **annotations):
    listed = [{10: key, 6 if isinstance(value, str) else 3: value} for key, value in annotations.items()]
    flows = [] if flow is None else [Fixed64(flow)]
    return packet(
        {10: sequence, 8: time, 11: {9: type, 11: uuid, 23: name, 22: category, 4: listed, 47: flows}}
    )
