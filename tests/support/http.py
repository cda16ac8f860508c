import json
import urllib.error
import urllib.request
from typing import NamedTuple
from urllib.parse import urlencode

from tests.support.waiting import PATIENCE


class Response(NamedTuple):
    status: int
    text: str
    headers: dict

    @property
    def json(self):
        return json.loads(self.text)


def get(port, path, token=None, tls=None, headers=(), **query):
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}{path}?{urlencode(query)}"
    request = urllib.request.Request(
        url, headers=dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    try:
        response = opener.open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Response(response.status, response.read().decode(), dict(response.headers))


def http_port_of(daemon):
    return int(daemon.expect(r"^status page on \S+:(\d+)/\n")[1])
