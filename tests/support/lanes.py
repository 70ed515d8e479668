"""Rewrites a lane file as if its process had run on a host with another clock."""

import io
import struct
import zlib


def read_varint(stream):
    value = shift = 0
    while (byte := stream.read(1)[0]) >= 128:
        value, shift = value | (byte - 128) << shift, shift + 7
    return value | byte << shift


def varint(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value >> 7)


def text(value):
    return varint(len(value)) + value.encode()


def sealed(fields):
    return fields + struct.pack("<I", zlib.crc32(fields))


def move_to_host(lane, hosts):
    """`hosts` has, by rank: a name, how far its wall clock is ahead, and how much faster it runs."""
    data = lane.read_bytes()
    (length,) = struct.unpack_from("<I", data, 12)
    identity = io.BytesIO(data[64 : 64 + length])
    run_id = read_varint(identity)
    for _ in ["host", "boot"]:
        identity.read(read_varint(identity))
    kept_from = identity.tell()
    for _ in ["pid", "parent", "birth"]:
        read_varint(identity)
    rank = read_varint(identity) if identity.read(1)[0] else None
    if rank not in hosts:
        return
    name, ahead_ns, drift = hosts[rank]
    for _ in range(read_varint(identity)):
        identity.read(read_varint(identity))
    read_varint(identity)
    kept = identity.getvalue()[kept_from : identity.tell()]
    start_ns, wall_ns = read_varint(identity) // 2, read_varint(identity) // 2

    def skewed(nanos):
        return nanos + round(nanos * drift)

    times = varint(2 * skewed(start_ns)) + varint(2 * (wall_ns + ahead_ns))
    new = varint(run_id) + text(name) * 2 + kept + times + identity.read()
    size, last_seen = struct.unpack_from("<Qq", data, 20)
    status = sealed(struct.pack("<Qq", size + len(new) - length, skewed(last_seen)) + data[36:60])
    parts, at = [data[:12], struct.pack("<II", len(new), zlib.crc32(new)), status, new], 64 + length
    while at < len(data):
        (payload,), (nanos,) = struct.unpack_from("<I", data, at + 8), struct.unpack_from("<q", data, at + 24)
        parts += [
            sealed(data[at : at + 24] + struct.pack("<q", skewed(nanos))),
            data[at + 36 : at + 36 + payload],
        ]
        at += 36 + payload
    lane.write_bytes(b"".join(parts))
