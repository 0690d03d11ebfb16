"""Runs in the peers' environment, and answers `PeerProcess`."""

import json
import sys

from bench.peers.dspark import Dspark
from bench.peers.vlm import Vlm


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    name, *pair = sys.argv[1:]
    peer = Vlm(*pair) if name == "mlx-vlm" else Dspark(*pair).tuned()
    for line in sys.stdin:
        print(json.dumps(peer.time(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
