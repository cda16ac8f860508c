"""`rdzv page` without a browser. tests/web/test_page.py has it with one."""

import socket
from urllib.parse import urlsplit

import rdzv
from tests.support.http import get
from tests.support.processes import python
from tests.support.users import WITH_PYTHON, public_folder


def address_of(child):
    return urlsplit(child.expect(r"^(http\S+)\n")[1])


def test_it_needs_no_token_and_answers_only_under_its_own_address(server, command):
    with rdzv.join("job", size=1):
        address = address_of(command("page", "job", "--no-browser"))
        port, api = address.port, f"{address.path}api/v1"
        assert (address.hostname, address.fragment) == ("127.0.0.1", "job=job")
        assert get(port, f"{api}/job", job="job").json["state"] == "running"
        assert [each["job"] for each in get(port, f"{api}/jobs").json["items"]] == ["job"]
        assert get(port, f"{api}/job", job="other").status == 404
        assert get(port, "/api/v1/jobs").status == 404
        assert get(port, f"{api}/jobs", headers={"Host": "site.example"}).status == 403


def test_another_user_is_refused_even_with_the_address(command, processes):
    with public_folder() as folder:
        address = address_of(command("page", "--no-browser"))
        source = f"""
            from http.client import HTTPConnection
            (connection := HTTPConnection("127.0.0.1", {address.port})).request("GET", "{address.path}api/v1/jobs")
            print(connection.getresponse().status)
        """
        assert processes.start(*WITH_PYTHON, *python(source), cwd=folder).succeeds() == "403\n"
        assert processes.python(source).succeeds() == "200\n"


def test_it_opens_the_users_browser(command, tmp_path):
    (browser := tmp_path / "browser").write_text('#!/bin/sh\necho "opened $1"\n')
    browser.chmod(0o755)
    child = command("page", env={"BROWSER": browser})
    assert child.expect(r"^opened (\S+)\n")[1] == address_of(child).geturl()


def test_a_port_that_is_taken_and_an_unknown_job_are_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        child = command("page", "--port", taken.getsockname()[1])
        assert (child.wait(), "Address already in use" in child.stderr) == (2, True)
    assert command("page", "bert").wait() == 7
