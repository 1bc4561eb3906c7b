"""Calls to a server's HTTP port, with the standard library's client."""

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection


def request_json(port, path, body=None, headers=(), verb="POST", tls=None):
    """Return the status and the parsed response. A `body` that is not a dict is sent as it is."""
    connection = (
        HTTPSConnection("127.0.0.1", port, timeout=120, context=tls)
        if tls
        else HTTPConnection("127.0.0.1", port, timeout=120)
    )
    with closing(connection):
        encoded = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(verb, path, encoded, {"Content-Type": "application/json", **dict(headers)})
        response = connection.getresponse()
        assert response.headers.get_content_type() == "application/json"
        return response.status, json.loads(response.read())


def get_reason(response):
    """Return the HTTP status and the reason of an error response."""
    status, document = response
    return status, document["details"][0]["reason"]
