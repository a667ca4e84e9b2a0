"""Groups of ranks on loopback. Each is started once, and runs whatever function a test hands it."""

import sys

import cloudpickle
import forks
import pytest
from ranks import serve

SECONDS = 240


class Group:
    def __init__(self, size, make_folder):
        self._size, self._make_folder = size, make_folder
        self._start()

    def _start(self):
        size, folder = self._size, self._make_folder()
        self.pipes, self.processes = [], []
        for rank in range(size):
            near, far = forks.forking.Pipe()
            self.processes.append(forks.start(serve, far, rank, size, folder / "store"))
            self.pipes.append(near)
            far.close()

    def outcomes(self, function, *arguments, only=None):
        """Gives each rank's result or exception, or `only` one's."""
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        for pipe in self.pipes:
            pipe.send_bytes(cloudpickle.dumps((function, arguments)))
        return [self._outcome(pipe) for pipe in self.pipes] if only is None else self._outcome(self.pipes[only])

    def _outcome(self, pipe):
        assert pipe.poll(SECONDS), "a rank hangs"
        return cloudpickle.loads(pipe.recv_bytes())

    def __call__(self, function, *arguments):
        outcomes = self.outcomes(function, *arguments)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            self.close()  # ranks that are out of step would fail the next test too
            self._start()
            raise ExceptionGroup("ranks failed", errors)
        return outcomes

    def close(self):
        for process in self.processes:
            forks.kill(process)


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    made = []
    yield lambda size: made.append(Group(size, lambda: tmp_path_factory.mktemp("ranks"))) or made[-1]
    for group in made:
        group.close()


@pytest.fixture(scope="session")
def two(groups):
    return groups(2)


@pytest.fixture(scope="session")
def four(groups):
    return groups(4)
