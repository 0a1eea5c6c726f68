import textwrap

import pytest


@pytest.fixture
def server(project):
    """Libraries call home by themselves, so every other host is sent to a proxy that does not exist."""
    from servers import running

    proxy = "http://127.0.0.1:9"
    project.env |= {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
    with running() as server:
        project.env["URL"] = server.url
        yield server


@pytest.fixture
def tried(project):
    """Runs code in a trial, where its assertions have to hold, and returns the plan."""

    def run(code, *options, **env):
        project.toy(setup=f"URL = os.environ['URL']\n{textwrap.dedent(code)}")
        return project.plan("train.py", "--goal", "fit", *options, env=env)

    return run
