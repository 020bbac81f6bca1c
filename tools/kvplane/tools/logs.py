"""One log format for every process, on standard error."""

import logging
import os


def configure(process: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {process}: %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )
    logging.getLogger("kvplane").setLevel(logging.INFO)
    logging.getLogger("__main__").setLevel(logging.INFO)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
