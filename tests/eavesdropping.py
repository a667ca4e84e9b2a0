"""A `hansa` command that appends all that TLS decrypts to a file."""

import os
import ssl

import forks


def logged(read, log):
    def reading(self, length=1024, buffer=None):
        found = read(self, length, buffer)
        os.write(log, found if buffer is None else bytes(buffer[:found]))
        return found

    return reading


def command(heard, *arguments):
    log = os.open(heard, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    ssl.SSLSocket.read, ssl.SSLObject.read = logged(ssl.SSLSocket.read, log), logged(ssl.SSLObject.read, log)
    forks.command(*arguments)
