"""`python eavesdropping.py LOG ARGUMENTS...` is `hansa ARGUMENTS...`, and appends all that TLS decrypts to LOG."""

import os
import ssl
import sys

from hansa.cli import program


def logged(read, log):
    def reading(self, length=1024, buffer=None):
        found = read(self, length, buffer)
        os.write(log, found if buffer is None else bytes(buffer[:found]))
        return found

    return reading


if __name__ == "__main__":
    log = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    ssl.SSLSocket.read, ssl.SSLObject.read = logged(ssl.SSLSocket.read, log), logged(ssl.SSLObject.read, log)
    program()
