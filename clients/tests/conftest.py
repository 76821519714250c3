import pytest
from harness import Daemon


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(config, folder=tmp_path, **options):
        daemon = Daemon(folder, config, **options)
        started.append(daemon)
        daemon.start()
        return daemon

    yield start
    for daemon in started:
        daemon.close()
        print(daemon.log()[-5000:])
