"""Azure's storage. Its client needs no content in the answer to a write, but each operation has its own status."""

from collections.abc import AsyncIterator
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import parse_qs, urlsplit

from autobs.probe.network import gate
from autobs.probe.network.requests import Request
from autobs.probe.patching import Hook, around

HEADER = "x-ms-version"  # Every request has it.
ANSWER_HEADERS = {"ETag": '"trial"', "x-ms-lease-id": "trial"}

_OK, _CREATED, _ACCEPTED, _NO_CONTENT = 200, 201, 202, 204
_BY_COMPONENT = {"tags": _NO_CONTENT} | dict.fromkeys(("metadata", "properties", "tier", "acl", "undelete"), _OK)


def status_for(request: Request, headers: dict[str, str]) -> int:
    query = parse_qs(urlsplit(request.url).query)
    component = query.get("comp", [""])[0]
    is_copy = "x-ms-copy-source" in headers and not (component or "x-ms-blob-type" in headers)
    if request.method == "DELETE" or is_copy or query.get("action") == ["append"]:
        return _ACCEPTED
    if request.method != "PUT" or headers.get("x-ms-lease-action", "acquire") != "acquire":
        return _OK
    return _BY_COMPONENT.get(component, _CREATED)


def guard_batches(module: ModuleType) -> None:
    """The answer to a batch, as from `delete_blobs`, has a part for each request."""

    @around(module.StorageAccountHostsMixin, "_batch_send", in_children=True)
    def _(send: Hook, client: Any, *requests: Any, **options: Any) -> Any:
        return iter(_parts(requests)) if gate.holds_back(client.url) else send(client, *requests, **options)


def guard_async_batches(module: ModuleType) -> None:
    async def answers(requests: tuple[Any, ...]) -> AsyncIterator[Any]:
        for part in _parts(requests):
            yield part

    @around(module.AsyncStorageAccountHostsMixin, "_batch_send", in_children=True)
    async def _(send: Hook, client: Any, *requests: Any, **options: Any) -> Any:
        return answers(requests) if gate.holds_back(client.url) else await send(client, *requests, **options)


def _parts(requests: tuple[Any, ...]) -> list[Any]:
    return [SimpleNamespace(request=each, status_code=_ACCEPTED, reason="Accepted", headers={}) for each in requests]
