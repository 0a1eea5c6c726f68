"""What each of these scripts saves, so that a test can see what its run used."""

import json
import os
from pathlib import Path


def record(size, optimizer, **more):
    result = json.dumps({"rank": int(os.environ["RANK"]), "size": size, "lr": optimizer.defaults["lr"], **more})
    Path("out").mkdir(exist_ok=True)
    with open(f"out/rank{os.environ['RANK']}.json", "x") as file:  # It fails if a trial has left one.
        file.write(result)
    os.write(1, f"\nRESULT {result}\n".encode())
