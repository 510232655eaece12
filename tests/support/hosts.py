"""A make-believe machine, for tests of pure decisions."""

from nbdist.protocol.frames import Host


def host(name="pc", system="Windows", address="192.0.2.2", dialled="192.0.2.1"):
    return Host(name, system, r"C:\Python\python.exe", "work", address, dialled)
