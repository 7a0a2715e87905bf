"""Runs several commands in one process, or in one start of torchrun, and prints their statuses."""

import json
import sys

from lown.cli import main
from lown.files.ranks import is_first_process

for command in json.loads(sys.argv[1]):
    status = main(command)
    if is_first_process():
        print(json.dumps({"status": status}), flush=True)
