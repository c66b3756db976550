"""Runs Python as a sandbox would that lacks some system calls: `restricted.py NAME,NAME ARGS...`"""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"seccomp": 317, "unshare": 272, "landlock": 444},
    "aarch64": {"seccomp": 277, "unshare": 97, "landlock": 444},
}
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x00050000
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2


def withhold(names):
    code = struct.pack("HBBI", LOAD_NUMBER, 0, 0, 0)
    for name in names:
        code += struct.pack("HBBI", JUMP_IF_EQUAL, 0, 1, NUMBERS[platform.machine()][name])
        code += struct.pack("HBBI", RETURN, 0, 0, FAIL | errno.ENOSYS)
    code += struct.pack("HBBI", RETURN, 0, 0, ALLOW)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    libc = ctypes.CDLL(None)
    assert libc.prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0


if __name__ == "__main__":
    withhold(sys.argv[1].split(","))
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
