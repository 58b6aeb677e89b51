"""A process to call a function in, so that a crash or a hang is a result."""

import multiprocessing
import resource
import signal


class Died(Exception):
    def __init__(self, status, detail):
        super().__init__(detail)
        self.status = status


class Worker:
    """A call may use `limit` seconds of processor time, and wait twenty times as long."""

    def __init__(self, function, limit):
        self._function, self._limit, self._process = function, limit, None

    def submit(self, *arguments):
        if self._process is None:
            # Forking saves importing PyTorch again after each crash.
            self.connection, theirs = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("fork").Process(
                target=self._serve, args=(theirs,), daemon=True
            )
            self._process.start()
            theirs.close()
        self.connection.send(arguments)

    def result(self):
        try:
            return self.connection.recv()
        except EOFError:
            self._process.join()
            code, self._process = self._process.exitcode, None
        if -code in (signal.SIGPROF, signal.SIGALRM):
            raise Died("hang", f"no result in {self._limit} s")
        raise Died("crash", signal.strsignal(-code) if code < 0 else f"exit status {code}")

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()

    def _serve(self, connection):
        self.connection.close()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, self._limit)
            signal.setitimer(signal.ITIMER_REAL, 20 * self._limit)
            result = self._function(*arguments)
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(result)
