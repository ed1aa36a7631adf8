"""Lets schemathesis send random bytes where a tar is expected."""

import schemathesis


@schemathesis.serializer("application/x-tar")
def as_bytes(context, value):
    return value if isinstance(value, bytes) else repr(value).encode()
