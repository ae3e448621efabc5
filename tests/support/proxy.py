"""A TCP relay on loopback that can silence or reset single connections."""

import socket
import threading
from contextlib import suppress


class Relayed:
    def __init__(self, near, far, proxy):
        self.sent, self._sockets, self._proxy = 0, (near, far), proxy
        self.silent = False  # both ways
        self.deaf = False  # only the worker's replies are lost
        for ends in ((near, far), (far, near)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with suppress(OSError):
            while (data := source.recv(16384)) and not self.silent:
                if source is self._sockets[0] or not self.deaf:
                    target.sendall(data)
                if source is self._sockets[0]:
                    self.sent += len(data)
                    self._proxy.after_sending(self)
        if not self.silent:  # or else the close is lost too
            self.reset()

    def reset(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.reset()
        for each in self._sockets:
            each.close()


class Proxy:
    """A context manager. `after_sending` gets a connection whenever it has carried bytes towards the worker."""

    def __init__(self, worker, after_sending=lambda connection: None):
        self.connections, self.after_sending, self._port = [], after_sending, worker.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.connections.append(Relayed(near, socket.create_connection(("127.0.0.1", self._port)), self))

    def busiest(self):
        return max((each for each in self.connections if not each.silent), key=lambda each: each.sent)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for connection in self.connections:
            connection.close()
