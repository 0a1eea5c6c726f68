"""The Hugging Face hub. These are the writers that return something, or that upload through native code.

Its other writers, such as `create_tag` and `delete_repo`, are content with the backstop's empty answer.
"""

import contextlib
import importlib
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from autobs.probe.network import gate
from autobs.probe.patching import Hook, around

_COMMIT = "0" * 40
Arguments = dict[str, Any]


def guard(hub: ModuleType) -> None:
    def repo_url(api: Any, given: Arguments) -> Any:
        folder = "" if given.get("repo_type") in (None, "model") else f"{given['repo_type']}s/"
        return hub.RepoUrl(f"{api.endpoint}/{folder}{_with_owner(api, given['repo_id'], given)}", api.endpoint)

    def commit(api: Any, given: Arguments) -> Any:
        info = {"commit_message": given.get("commit_message") or "", "commit_description": "", "oid": _COMMIT}
        if "_endpoint" in inspect.signature(hub.CommitInfo.__init__).parameters:
            info["_endpoint"] = api.endpoint
        pull_request = f"{repo_url(api, given)}/discussions/1" if given.get("create_pr") else None
        return hub.CommitInfo(commit_url=f"{repo_url(api, given)}/commit/{_COMMIT}", pr_url=pull_request, **info)

    def bucket_url(api: Any, given: Arguments) -> Any:
        url = f"{api.endpoint}/buckets/{_with_owner(api, given['bucket_id'], given)}"
        return importlib.import_module("huggingface_hub").BucketUrl(url, api.endpoint)

    answers: dict[str, Callable[[Any, Arguments], Any]] = {
        "create_repo": repo_url,
        "create_bucket": bucket_url,
        "create_commit": commit,
        "upload_folder": commit,
        **dict.fromkeys(("upload_large_folder", "preupload_lfs_files", "_batch_bucket_files"), lambda *_: None),
    }
    for name, answer in answers.items():
        _answer_with(hub.HfApi, name, answer)
        if hasattr(hub, name):  # The module's functions are methods that were bound on import.
            setattr(hub, name, getattr(hub.api, name))


def _answer_with(owner: Any, name: str, answer: Callable[[Any, Arguments], Any]) -> None:
    @around(owner, name, in_children=True)
    def _(original: Hook, api: Any, *args: Any, **options: Any) -> Any:
        given = dict(zip(list(inspect.signature(original).parameters)[1:], args, strict=False)) | options
        if not gate.holds_back(f"{api.endpoint}/{given.get('repo_id')}/{given.get('path_in_repo')}"):
            return original(api, *args, **options)
        if not given.get("run_as_future"):
            return answer(api, given)
        done: Future[Any] = Future()
        done.set_result(answer(api, given))
        return done


def _with_owner(api: Any, name: str, given: Arguments) -> str:
    if "/" in name:
        return name
    with contextlib.suppress(Exception):  # Nobody may be logged in, or the hub may be out of reach.
        return f"{api.whoami(given.get('token'))['name']}/{name}"
    return f"trial/{name}"
